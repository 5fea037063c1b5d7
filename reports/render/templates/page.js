// Wires the filters and the address to the views.

const NO_FILTERS = Object.fromEntries(FILTERS.map((name) => [name, ""]));
const STATUS = { new: "new failures", known: "known failures", lost: "worse, not failing", fixed: "fixed", better: "better", partly: "partly checked" };
const form = document.getElementById("filters");
const byId = (id) => document.getElementById(id);

function fillFilters() {
  const distinct = (name) => [...new Set(columns[name].values.flat())].filter(Boolean).sort();
  const choices = {
    flow: ["All flows", distinct("flow")],
    op: ["All operators", distinct("about")],
    tag: ["All tags", distinct("tags")],
    without: ["Exclude a tag", distinct("tags")],
    verdict: ["All verdicts", data.verdicts.filter((verdict) => columns.verdict.values.includes(verdict))],
    status: ["Any status", Object.keys(STATUS)],
    evidence: ["Any evidence", distinct("evidence")],
  };
  for (const [name, [all, options]] of Object.entries(choices)) {
    const label = (option) => (name === "status" ? STATUS[option] : option);
    form.elements[name].append(new Option(all, ""), ...options.map((option) => new Option(label(option), option)));
  }
}

// The filters that no control shows, each with a link that removes it.
function chips(view) {
  const chip = (changes, text) => Object.assign(link(changes, `${text} ✕`), { className: "chip", title: "Remove this filter" });
  const cause = data.causes[view.cause];
  return [
    ...(cause ? [chip({ cause: "" }, `Cause: ${cause.title}`)] : []),
    ...excluded(view).map((tag) => chip({ without: excluded(view).filter((other) => other !== tag).join() }, `Without ${tag}`)),
  ];
}

function render() {
  const view = state();
  const views = { cases: casesView, run: () => [], ...(data.diff && { diff: diffView }) };
  const name = Object.hasOwn(views, view.view) ? view.view : "";
  if (name !== "cases") delete view.cause; // a cause narrows only the list of its cases
  const rows = filteredRows(view);
  const focused = document.activeElement;

  for (const control of form.elements) control.value = (control.name !== "without" && view[control.name]) || "";
  for (const tab of document.querySelectorAll("nav a")) {
    tab.href = href({ view: tab.dataset.view, kind: "", cause: "" });
    tab.ariaCurrent = tab.dataset.view === name ? "page" : null;
  }
  byId("chips").replaceChildren(...chips(view));
  byId("shown").textContent = (rows.length < total ? `${integer(rows.length)} of ` : "") + plural(total, "result");
  byId("clear").href = href(NO_FILTERS);
  byId("clear").hidden = !FILTERS.some((filter) => view[filter]);
  byId("run").hidden = name !== "run";
  if (data.diff) byId("setup").hidden = name !== "diff";
  byId("view").replaceChildren(el("div", {}, (views[name] ?? overview)(rows, view)));
  if (!focused.checkVisibility()) refocus(focused.id);
}

// The focus goes to the same link in the new view. If that has none, it goes to the view's first heading.
function refocus(id) {
  const targets = [id && byId(id), ...document.querySelectorAll("main h2")];
  targets.find((target) => target && target.checkVisibility())?.focus({ preventScroll: true });
}

// Each entry of the history keeps its own place, since the browser would restore that before the view is drawn.
const keepPlace = () => history.replaceState({ top: scrollY, focused: document.activeElement?.id }, "");

// A search is one entry of the history, so that Back undoes it whole, and not a letter at a time.
let isSearching = false;

function goTo(address, searches = false) {
  const [before, turnsPage] = [state(), ["previous", "next"].includes(document.activeElement?.id)];
  keepPlace();
  history[searches && isSearching ? "replaceState" : "pushState"](null, "", address);
  isSearching = searches;
  render();
  if (turnsPage) refocus();
  if (turnsPage || before.view !== state().view) showOpenCase();
}

function showOpenCase() {
  const line = document.querySelector("tr.open");
  if (!line) return scrollTo(0, 0);
  line.scrollIntoView({ block: "center" });
  line.querySelector("a").focus({ preventScroll: true });
}

function restore() {
  isSearching = false;
  render();
  if (!history.state) return showOpenCase();
  scrollTo(0, history.state.top);
  if (history.state.focused) byId(history.state.focused)?.focus({ preventScroll: true });
}

history.scrollRestoration = "manual";
form.addEventListener("submit", (event) => event.preventDefault());
form.addEventListener("input", ({ target }) => {
  const chosen = target.name === "without" ? [...new Set([...excluded(state()), target.value])].join() : target.value;
  goTo(href({ [target.name]: chosen }), target.name === "q");
});
addEventListener("click", (event) => {
  const address = event.target.closest("a")?.getAttribute("href");
  if (!address?.startsWith("#") || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  goTo(address);
});
addEventListener("popstate", restore);
addEventListener("pagehide", keepPlace);
fillFilters();
restore();
