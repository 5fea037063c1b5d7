// Wires the filters and the address to the views.

const NO_FILTERS = Object.fromEntries(FILTERS.map((name) => [name, ""]));
const STATUS = { new: "new failures", known: "known failures", lost: "lost since the baseline", fixed: "fixed", partly: "partly checked" };
const form = document.getElementById("filters");
const byId = (id) => document.getElementById(id);

function fillFilters() {
  const distinct = (name) => [...new Set(columns[name].values.flat())].filter(Boolean).sort();
  const choices = {
    flow: ["All flows", distinct("flow")],
    op: ["All operators", distinct("about")],
    tag: ["All tags", distinct("tags")],
    verdict: ["All verdicts", data.verdicts.filter((verdict) => columns.verdict.values.includes(verdict))],
    status: ["Any status", Object.keys(STATUS)],
    evidence: ["Any evidence", distinct("evidence")],
  };
  for (const [name, [all, options]] of Object.entries(choices)) {
    const label = (option) => (name === "status" ? STATUS[option] : option);
    form.elements[name].append(new Option(all, ""), ...options.map((option) => new Option(label(option), option)));
  }
}

function render() {
  const view = state();
  const views = { cases: casesView, run: () => [], ...(data.diff && { diff: diffView }) };
  const name = Object.hasOwn(views, view.view) ? view.view : "";
  const rows = filteredRows(view);

  for (const control of form.elements) control.value = view[control.name] ?? "";
  for (const tab of document.querySelectorAll("nav a")) {
    tab.href = href({ view: tab.dataset.view, kind: "" });
    tab.ariaCurrent = tab.dataset.view === name ? "page" : null;
  }
  byId("shown").textContent = (rows.length < total ? `${integer(rows.length)} of ` : "") + plural(total, "result");
  byId("clear").href = href(NO_FILTERS);
  byId("clear").hidden = !FILTERS.some((filter) => view[filter]);
  byId("run").hidden = name !== "run";
  if (data.diff) byId("setup").hidden = name !== "diff";
  byId("view").replaceChildren(el("div", {}, (views[name] ?? overview)(rows, view)));
}

form.addEventListener("submit", (event) => event.preventDefault());
form.addEventListener("input", ({ target }) => {
  // Typing replaces the address, so that Back does not undo it a letter at a time.
  history[target.name === "q" ? "replaceState" : "pushState"](null, "", href({ [target.name]: target.value }));
  render();
});
addEventListener("hashchange", ({ oldURL }) => {
  const before = Object.fromEntries(new URLSearchParams(new URL(oldURL).hash.slice(1)));
  render();
  if (before.view !== state().view || before.page !== state().page) scrollTo(0, 0);
});
fillFilters();
render();
