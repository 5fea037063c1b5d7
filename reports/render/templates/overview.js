// The first view: causes, then each flow's verdicts, delegation and accuracy, then operator x flow.

const FIRST_CAUSES = 6;
const MOST_CAUSES = 30;
const SNR_STEP = 5;
const SNR_BINS = 34; // 0 to 160 dB, a gap, and one for exact results
const EXACT_DB = 300;

function overview(rows, view) {
  const byFlow = [...groupBy(rows, (row) => value("flow", row))].sort(([a], [b]) => (a < b ? -1 : 1));
  return [causesSection(rows, view), flowsSection(byFlow, view), matrixSection(byFlow, view)];
}

function causeGroups(rows) {
  return [...groupBy(rows.filter((row) => numbers.cause[row] >= 0), (row) => numbers.cause[row])]
    .map(([index, members]) => ({ ...data.causes[index], rows: members, target: { view: "cases", cause: index } }))
    .sort((a, b) => a.known - b.known || (a.known && a.rank - b.rank) || b.rows.length - a.rows.length);
}

function causesSection(rows, view) {
  const groups = causeGroups(rows);
  const tally = (known, noun) => {
    const own = groups.filter((group) => group.known === known);
    const cases = own.reduce((sum, group) => sum + group.rows.length, 0);
    const inRun = numbers.cause.filter((index) => data.causes[index]?.known === known).length;
    if (cases < inRun) return `The filters show ${integer(cases)} of ${plural(inRun, noun)}`;
    return cases ? `${plural(cases, noun)} from ${plural(own.length, "cause")}` : `No ${noun}s`;
  };
  const others = [
    ["lost", "worse than the baseline without failing", (row) => value("status", row) === "lost"],
    ["fixed", "fixed since the baseline", (row) => value("status", row) === "fixed"],
    ["better", "better than the baseline", (row) => numbers.better[row]],
    ["partly", "only partly checked", (row) => numbers.partlyChecked[row]],
  ].map(([status, words, test]) => {
    const cases = rows.filter(test).length;
    return cases > 0 && el("p", {}, link({ view: "cases", status }, `${plural(cases, "case")} ${words}`));
  });
  return section("causes", `${tally(false, "new failure")}. ${tally(true, "known failure")}.`, causeTable(groups, view), others);
}

function causeTable(groups, view) {
  if (!groups.length) return null;
  const shown = view.causes ? groups : groups.slice(0, Math.max(FIRST_CAUSES, Math.min(MOST_CAUSES, groups.filter((group) => !group.known).length)));
  const lines = shown.map((group) => {
    const flows = [...new Set(group.rows.map((row) => value("flow", row)))].sort();
    const example = group.rows.includes(group.example) ? group.example : group.rows[0];
    return el("tr", { className: "card" },
      cell("number", integer(group.rows.length)),
      cell("tight", mark(group.known ? "known" : "new", group.verdict), group.stage && `at ${group.stage}`),
      cell("tight", group.fault),
      cell("text", link(group.target, group.title), group.facts.map(([name, text]) => el("div", { className: "small quiet" }, `${name}: ${text}`))),
      el("td", { className: "small", title: flows.join(", ") }, flows.length > 2 ? `${flows.length} flows` : flows.join(", ")),
      cell("number", copyButton(command(example))));
  });
  return [
    table([numberHeading("Cases"), "Verdict", "Whose fault", "Cause", "Flows", ""], lines),
    shown.length < groups.length && el("p", {}, steadyLink("more-causes", { causes: "all" }, `Show all ${groups.length} causes`)),
    view.causes && el("p", {}, steadyLink("more-causes", { causes: "" }, "Show fewer causes")),
  ];
}

function marks(rows, operator) {
  const groups = groupBy(rows, (row) => markOf(row, operator));
  const partly = rows.filter((row) => numbers.partlyChecked[row]).length;
  return [
    Object.keys(MARKS).filter((name) => groups.has(name)).map((name) => mark(name, integer(groups.get(name).length))),
    partly > 0 && el("span", { className: "small quiet" }, `(${integer(partly)} partly checked)`),
  ];
}

function flowsSection(byFlow, view) {
  const legend = el("div", { className: "legend" }, Object.entries(MARKS).map(([name, [, words]]) => el("span", {}, mark(name, ""), words)));
  const ticks = el("div", { className: "ticks" }, ["≤0", "40", "80", "120", "exact"].map((tick) => el("span", {}, tick)));
  const lines = byFlow.map(([flow, rows]) => {
    const source = (row) => value("evidence", row) + (value("runner", row) && ` (${value("runner", row)})`);
    const evidence = [...new Set(rows.filter((row) => value("evidence", row) !== "none").map(source))];
    return el("tr", { className: "card" },
      cell("text", link({ view: "cases", flow }, flow)),
      cell("", marks(rows, view.op)),
      cell("small", evidence.sort().join(", ") || "none"),
      cell("small", delegationPlot(rows)),
      cell("", accuracyPlot(rows)));
  });
  const headings = ["Flow", "Verdicts", "Numbers from", "Operators delegated", ["SNR in dB (hatched: failing)", ticks]];
  return section("flows", "Flows", legend, table(headings, lines));
}

function delegationPlot(rows) {
  const sum = (name) => rows.reduce((n, row) => n + numbers[name][row], 0);
  const taken = sum("delegated");
  const all = taken + sum("cpu");
  if (!all) return null;
  const share = (100 * taken) / all;
  return [el("div", { className: "bar" }, el("span", { style: `width: ${share}%` })), `${Math.floor(share)}% of ${integer(all)}`];
}

function accuracyPlot(rows) {
  const binOf = (snr) => (snr >= EXACT_DB ? SNR_BINS - 1 : Math.max(0, Math.min(SNR_BINS - 3, Math.floor(snr / SNR_STEP))));
  // What was left in float is all but exact, and would hide the loss of what was quantized.
  const bins = groupBy(rows.filter((row) => numbers.snr[row] !== null && !leftInFloat(row)), (row) => binOf(numbers.snr[row]));
  if (!bins.size) return null;
  const tallest = Math.max(...[...bins.values()].map((members) => members.length));
  const bars = Array.from({ length: SNR_BINS }, (_, bin) => {
    const members = bins.get(bin) ?? [];
    const bad = members.filter((row) => failing.has(value("verdict", row))).length;
    const part = (className, n) => n > 0 && el("i", { className, style: `height: max(3px, ${(100 * n) / tallest}%)` });
    const range = bin === SNR_BINS - 1 ? "exact" : `about ${bin * SNR_STEP} dB`;
    return el("span", { title: `${range}: ${plural(members.length, "case")}, ${bad} failing` }, part("failing", bad), part("", members.length - bad));
  });
  return el("div", { className: "histogram", role: "img", ariaLabel: "Cases by SNR" }, bars);
}

function matrixSection(byFlow, view) {
  const operators = new Map();
  for (const [flow, rows] of byFlow) {
    for (const row of rows) {
      for (const operator of value("about", row)) {
        if (view.op && operator !== view.op) continue;
        if (!operators.has(operator)) operators.set(operator, { operator, cells: new Map(), new: 0, known: 0, lost: 0 });
        const line = operators.get(operator);
        if (!line.cells.has(flow)) line.cells.set(flow, []);
        line.cells.get(flow).push(row);
        const status = value("status", row);
        if (status in line) line[status]++;
      }
    }
  }
  if (!operators.size) return null;
  const byName = (a, b) => (a.operator < b.operator ? -1 : 1);
  const worstFirst = (a, b) => b.new + b.lost - a.new - a.lost || b.known - a.known || byName(a, b);
  const lines = [...operators.values()].sort(view.order ? byName : worstFirst).map(({ operator, cells }) =>
    el("tr", {},
      el("th", { scope: "row" }, link({ view: "cases", op: operator }, operator)),
      byFlow.map(([flow]) => cell("", cells.has(flow) && link({ view: "cases", op: operator, flow }, marks(cells.get(flow), operator))))));
  const breakable = (flow) => flow.split(/(?<=_)/).map((part) => [part, el("wbr", {})]);
  const order = steadyLink("order", { order: view.order ? "" : "name" }, view.order ? "sort worst first" : "sort by name");
  return section("matrix", [`${plural(operators.size, "operator")} `, el("span", { className: "small" }, order)],
    el("div", { className: "scroll" }, table(["Operator", ...byFlow.map(([flow]) => breakable(flow))], lines)));
}
