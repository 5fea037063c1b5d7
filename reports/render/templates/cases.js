// The list of cases, a page at a time, and the diff against a baseline.

const PAGE_ROWS = 100;
const FIRST_CHANGES = 20;
const SEVERITY = { new: 0, lost: 1, known: 2, fixed: 3, "": 4 };
const NOT_TAKEN = { fallback: "ran on the CPU", in_part: "was taken in part", in_float: "stayed in float" };
const OF_BOUND = "The largest error, divided by what rounding can explain. Above 1, the case fails.";
// The columns of figures. A first click puts the worst first, and a second the best.
const FIGURES = [
  { key: "snr", title: "SNR dB", values: numbers.snr, lowIsBad: true, show: (n) => (n >= EXACT_DB ? "exact" : figure(n)) },
  { key: "maxError", title: "Max error", values: numbers.maxError, show: figure },
  { key: "ratio", title: "Of bound", values: numbers.ratio, show: figure, help: OF_BOUND },
  { key: "bytes", title: "Program bytes", values: numbers.bytes, show: integer },
  ...data.metrics.map(([name, values]) => ({
    key: `metric ${name}`, title: name.replaceAll("_", " "), values, isMetric: true,
    show: (n) => (Number.isInteger(n) ? integer(n) : figure(n)),
  })),
];

function paged(items, view) {
  const last = Math.max(1, Math.ceil(items.length / PAGE_ROWS));
  const page = Math.min(Math.max(1, parseInt(view.page) || 1), last);
  const controls = last > 1 && quiet(
    page > 1 && steadyLink("previous", { page: page - 1 }, "Previous"), ` Page ${integer(page)} of ${integer(last)} `,
    page < last && steadyLink("next", { page: page + 1 }, "Next"));
  return [items.slice((page - 1) * PAGE_ROWS, page * PAGE_ROWS), controls];
}

function sortKeys(rows, view) {
  const column = FIGURES.find(({ key }) => key === view.sort);
  const sign = Boolean(column?.lowIsBad) === Boolean(view.best) ? -1 : 1;
  const keys = new Float64Array(total);
  for (const row of rows) {
    // A case without the figure comes last, whichever way the others go.
    keys[row] = !column ? SEVERITY[value("status", row)] : column.values[row] === null ? Infinity : sign * column.values[row];
  }
  return keys;
}

function figureHeading({ key, title, lowIsBad, help }, view) {
  const isSorted = view.sort === key;
  const rising = Boolean(lowIsBad) !== Boolean(view.best);
  const heading = numberHeading(steadyLink(`sort ${key}`, { sort: key, best: isSorted && !view.best ? "1" : "" }, title, isSorted && (rising ? " ▴" : " ▾")));
  return Object.assign(heading, { title: help ?? "", ariaSort: isSorted ? (rising ? "ascending" : "descending") : null });
}

function casesView(rows, view) {
  const keys = sortKeys(rows, view);
  rows.sort((a, b) => keys[a] - keys[b] || a - b);
  const opened = view.open ? rows.findIndex((row) => caseKey(row) === view.open) : -1;
  const [shown, controls] = paged(rows, opened < 0 ? view : { page: Math.floor(opened / PAGE_ROWS) + 1 });
  const figures = FIGURES.filter(({ values, isMetric }) => !isMetric || rows.some((row) => values[row] !== null));
  const headings = ["Case", "Flow", "Verdict", "Numbers from", ...figures.map((column) => figureHeading(column, view)), numberHeading("Delegated")];
  const cause = data.causes[view.cause];
  const title = plural(rows.length, "case") + (cause ? `: ${cause.title}` : "");
  const page = Math.floor(rows.indexOf(shown[0]) / PAGE_ROWS) + 1;
  const lines = shown.map((row) => caseLines(row, { ...view, page }, figures, rows.length === 1));
  return section("cases", title, rows.length ? table(headings, lines) : quiet("No case matches the filters."), controls,
    quiet(`Of bound: ${OF_BOUND} SNR and max error are against the float model.`));
}

const caseKey = (row) => `${value("flow", row)} ${value("case", row)}`;

function caseLines(row, view, figures, alone) {
  const open = view.open === caseKey(row);
  const verdict = value("verdict", row);
  const status = value("status", row);
  const operators = numbers.delegated[row] + numbers.cpu[row];
  const name = markOf(row, view.op);
  const notes = [
    name !== markOf(row) && name in NOT_TAKEN && `${view.op} ${NOT_TAKEN[name]}`,
    ...value("losses", row), status === "fixed" && "fixed", numbers.partlyChecked[row] > 0 && "partly checked",
  ];
  const toggle = steadyLink(`case ${row}`, { page: view.page > 1 ? view.page : "", open: open ? "" : caseKey(row) }, value("case", row));
  const line = el("tr", { className: open ? "card open" : "card" },
    cell("text", Object.assign(toggle, { ariaExpanded: open || alone })),
    cell("", value("flow", row)),
    cell("tight", mark(name, verdict), failing.has(verdict) && value("stage", row) && `at ${value("stage", row)} `, notes.filter(Boolean).join(", ")),
    cell("", value("evidence", row)),
    figures.map(({ values, show }) => cell("number", values[row] !== null && show(values[row]))),
    cell("number", operators > 0 && `${numbers.delegated[row]} of ${operators}`));
  return [line, (open || alone) && el("tr", { className: "details" }, el("td", { colSpan: line.cells.length }, details(row)))];
}

function details(row) {
  const block = (name) => value(name, row).length > 0 && el("pre", {}, value(name, row).join("\n"));
  const cause = data.causes[numbers.cause[row]];
  const toCopy = (text, label) => text && [el("code", {}, text), " ", copyButton(text, label)];
  const reduce = explain(row) && failing.has(value("verdict", row)) && `${explain(row).replace("etsuite explain", "etsuite reduce")} --out repro.py`;
  const facts = [
    ["Message", block("message")],
    ["Fault", value("fault", row)],
    ...(cause?.facts ?? []),
    ["Requirements missed", block("unmet")],
    ["Against the baseline", block("changes")],
    ["Worst element", value("worst", row)],
    ["Run by", value("runner", row)],
    ["Not checked", block("unchecked")],
    ["Whose fault", cause?.fault],
    ["etsuite's fault", value("suiteFault", row)],
    ["Culprit", value("culprit", row)],
    ["Raised in", value("raisedIn", row)],
    ["Traceback", block("traceback")],
    ...data.labelled.map(([label, name]) => [label, value(name, row)]),
    ["Baseline", value("baseline", row) || (value("status", row) === "new" && "none: this case is outside what is recorded, so its fault may be old")],
    ["Last output", block("log")],
    ["Operators", value("about", row).join(", ")],
    ["Tags", value("tags", row).join(", ")],
    ["Left on the CPU", value("cpuOps", row).join(", ")],
    ["Taken in part", value("inPart", row).join(", ")],
    ["Taken in float", value("inFloat", row).join(", ")],
    ["Evaluated in eager", value("eagerOps", row).join(", ")],
    ["Quantized", numbers.quantized[row] !== null && plural(numbers.quantized[row], "operator")],
    ["Judged one by one", numbers.stretches[row] > 0 && plural(numbers.stretches[row], "layer")],
    ["Repeat", toCopy(command(row))],
    ["Find the cause", toCopy(explain(row), "Copy explain")],
    ["Write a script", toCopy(reduce, "Copy reduce")],
  ];
  return el("dl", {}, facts.filter(([, content]) => content).map(([name, content]) => [el("dt", {}, name), el("dd", {}, content)]));
}

function diffView(rows, view) {
  const kept = new Set(rows);
  const only = (row) => ({ ...NO_FILTERS, view: "cases", open: caseKey(row) });
  const groups = causeGroups(rows).filter((group) => !group.known);
  // A missing case has no row in this run: only its id and flow can be filtered on.
  const matches = ([row, id, flow]) =>
    row >= 0 ? kept.has(row) : (view.flow ?? flow) === flow && id.toLowerCase().includes((view.q ?? "").toLowerCase());
  const kinds = data.diff.kinds.filter((kind) => !view.kind || kind.name === view.kind).map((kind) => {
    const changes = kind.changes.filter(matches);
    if (!changes.length) return null;
    const [shown, controls] = view.kind ? paged(changes, view) : [changes.slice(0, FIRST_CHANGES)];
    const lines = shown.map(([row, id, ...rest]) =>
      el("tr", { className: "card" }, cell("text", row >= 0 ? link(only(row), id) : id), rest.map((text) => cell("", text))));
    return section(kind.name, [kind.regression && mark("new", ""), `${kind.title}: ${plural(changes.length, "case")}`],
      table(["Case", "Flow", "Baseline", "This run"], lines), controls,
      view.kind ? quiet(link({ kind: "" }, "Back to every kind of change"))
        : shown.length < changes.length && quiet(link({ kind: kind.name }, `Show all ${integer(changes.length)}`)));
  });
  return [groups.length > 0 && !view.kind && section("causes", plural(groups.length, "cause"), causeTable(groups, view)), kinds];
}
