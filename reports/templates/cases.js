// The list of cases, a page at a time, and the diff against a baseline.

const PAGE_ROWS = 100;
const FIRST_CHANGES = 20;
const SEVERITY = { new: 0, lost: 1, known: 2, fixed: 3, "": 4 };
const SORT_KEYS = {
  snr: (row) => numbers.snr[row] ?? Infinity,
  ratio: (row) => -(numbers.ratio[row] ?? -Infinity),
  maxError: (row) => -(numbers.maxError[row] ?? -Infinity),
};

function paged(items, view) {
  const last = Math.max(1, Math.ceil(items.length / PAGE_ROWS));
  const page = Math.min(Math.max(1, parseInt(view.page) || 1), last);
  const controls = last > 1 && quiet(
    page > 1 && link({ page: page - 1 }, "Previous"), ` Page ${integer(page)} of ${integer(last)} `,
    page < last && link({ page: page + 1 }, "Next"));
  return [items.slice((page - 1) * PAGE_ROWS, page * PAGE_ROWS), controls];
}

function casesView(rows, view) {
  const keyOf = Object.hasOwn(SORT_KEYS, view.sort) ? SORT_KEYS[view.sort] : (row) => SEVERITY[value("status", row)];
  const keys = new Float64Array(total);
  for (const row of rows) keys[row] = keyOf(row);
  const [shown, controls] = paged(rows.sort((a, b) => keys[a] - keys[b] || a - b), view);
  const sortable = (sort, title) => numberHeading(link({ sort: view.sort === sort ? "" : sort }, title, view.sort === sort && " ▾"));
  const headings = ["Case", "Flow", "Verdict", "Numbers from", sortable("snr", "SNR dB"), sortable("maxError", "Max error"),
    sortable("ratio", "Of bound"), numberHeading("Delegated")];
  const cause = data.causes[view.cause];
  const title = plural(rows.length, "case") + (cause ? `: ${cause.title}` : "");
  const lines = shown.map((row) => caseLines(row, view, rows.length === 1));
  return section("cases", title, rows.length ? table(headings, lines) : quiet("No case matches the filters."), controls);
}

const caseKey = (row) => `${value("flow", row)} ${value("case", row)}`;

function caseLines(row, view, alone) {
  const open = view.open === caseKey(row);
  const verdict = value("verdict", row);
  const status = value("status", row);
  const operators = numbers.delegated[row] + numbers.cpu[row];
  const line = el("tr", {},
    cell("text", link({ page: view.page ?? "", open: open ? "" : caseKey(row) }, value("case", row))),
    cell("", value("flow", row)),
    cell("tight", mark(markOf(row), verdict), failing.has(verdict) && value("stage", row) && `at ${value("stage", row)}`,
      [status === "lost" && `lost ${value("losses", row).join(" and ")}`, status === "fixed" && "fixed",
        numbers.partlyChecked[row] > 0 && "partly checked"].filter(Boolean).join(", ")),
    cell("", value("evidence", row)),
    cell("number", numbers.snr[row] >= EXACT_DB ? "exact" : figure(numbers.snr[row])),
    cell("number", figure(numbers.maxError[row])),
    cell("number", figure(numbers.ratio[row])),
    cell("number", operators > 0 && `${numbers.delegated[row]} of ${operators}`));
  return [line, (open || alone) && el("tr", { className: "details" }, el("td", { colSpan: 8 }, details(row)))];
}

function details(row) {
  const block = (name) => value(name, row).length > 0 && el("pre", {}, value(name, row).join("\n"));
  const cause = data.causes[numbers.cause[row]];
  const facts = [
    ["Message", block("message")],
    ["Worst element", value("worst", row)],
    ["Not checked", block("unchecked")],
    ["Whose fault", cause?.fault],
    ["etsuite's fault", value("suiteFault", row)],
    ["Culprit", value("culprit", row)],
    ["Traceback", block("traceback")],
    ["Known", value("known", row)],
    ["Baseline", value("baseline", row)],
    ["Last output", block("log")],
    ["Operators", value("about", row).join(", ")],
    ["Tags", value("tags", row).join(", ")],
    ["Left on the CPU", value("cpuOps", row).join(", ")],
    ["Taken in float", value("inFloat", row).join(", ")],
    ["Evaluated in eager", value("eagerOps", row).join(", ")],
    ["Quantized", numbers.quantized[row] !== null && plural(numbers.quantized[row], "operator")],
    ["Program", numbers.bytes[row] !== null && plural(numbers.bytes[row], "byte")],
    ["Metrics", value("metrics", row).join("; ")],
    ["Repeat", command(row) && [el("code", {}, command(row)), " ", copyButton(command(row))]],
  ];
  return el("dl", {}, facts.filter(([, content]) => content).map(([name, content]) => [el("dt", {}, name), el("dd", {}, content)]));
}

function diffView(rows, view) {
  const kept = new Set(rows);
  const only = (row) => ({ ...NO_FILTERS, view: "cases", flow: value("flow", row), q: value("case", row), open: caseKey(row) });
  const groups = data.diff.causes
    .map((cause) => ({ ...cause, rows: cause.rows.filter((row) => kept.has(row)), target: only(cause.example) }))
    .filter((cause) => cause.rows.length);
  // A missing case has no row in this run: only its id and flow can be filtered on.
  const matches = ([row, id, flow]) =>
    row >= 0 ? kept.has(row) : (view.flow ?? flow) === flow && id.toLowerCase().includes((view.q ?? "").toLowerCase());
  const kinds = data.diff.kinds.filter((kind) => !view.kind || kind.name === view.kind).map((kind) => {
    const changes = kind.changes.filter(matches);
    if (!changes.length) return null;
    const [shown, controls] = view.kind ? paged(changes, view) : [changes.slice(0, FIRST_CHANGES)];
    const lines = shown.map(([row, id, ...rest]) =>
      el("tr", {}, cell("text", row >= 0 ? link(only(row), id) : id), rest.map((text) => cell("", text))));
    return section(kind.name, [kind.regression && mark("new", ""), `${kind.title}: ${plural(changes.length, "case")}`],
      table(["Case", "Flow", "Baseline", "This run"], lines), controls,
      view.kind ? quiet(link({ kind: "" }, "Back to every kind of change"))
        : shown.length < changes.length && quiet(link({ kind: kind.name }, `Show all ${integer(changes.length)}`)));
  });
  return [groups.length > 0 && !view.kind && section("causes", plural(groups.length, "cause"), causeTable(groups, view)), kinds];
}
