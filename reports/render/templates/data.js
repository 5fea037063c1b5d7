// The results, the filters over them, and the few elements that every view uses.
"use strict";

const data = JSON.parse(document.getElementById("data").textContent);
const { columns, numbers } = data;
const total = columns.case.rows.length;
const failing = new Set(data.failing);
const value = (name, row) => columns[name].values[columns[name].rows[row]];
const command = (row) => value("command", row).join(value("case", row));
const explain = (row) => value("explain", row).join(value("case", row));
const leftInFloat = (row) => value("verdict", row).endsWith("(in float)");

const MARKS = {
  new: ["✗", "new failure, or worse than the baseline"],
  known: ["✗ known", "known failure"],
  pass: ["✓", "ran on the backend, and is right"],
  emulator: ["emu", "right on an emulator"],
  reference: ["ref", "right on a reference model"],
  in_float: ["float", "taken, but left in float on a quantized flow"],
  lowered: ["low", "lowered, never run"],
  in_part: ["part", "taken in part, with the rest on the CPU"],
  fallback: ["cpu", "not taken by the backend"],
  unsupported: ["n/a", "unsupported"],
  not_run: ["?", "not run"],
  skipped: ["skip", "not checked here"],
};

// Given an operator, a pass counts only if the backend took that very operator, and not in float.
function markOf(row, operator) {
  const verdict = value("verdict", row);
  const status = value("status", row);
  if (verdict === "not_run") return verdict;
  if (status === "new" || status === "lost") return "new";
  if (status === "known") return status;
  if (verdict === "not checked here") return "skipped";
  if (verdict === "fallback" || verdict === "unsupported") return verdict;
  if (operator === undefined ? leftInFloat(row) : value("inFloat", row).includes(operator)) return "in_float";
  if (value("inPart", row).includes(operator)) return "in_part";
  if (operator !== undefined && !value("credited", row).includes(operator)) return "fallback";
  if (verdict !== "pass") return verdict;
  const evidence = value("evidence", row);
  return evidence === "reference" || evidence === "emulator" ? evidence : "pass";
}

// The view lives in the address, so that a link keeps it.
const FILTERS = ["q", "flow", "op", "tag", "without", "verdict", "status", "evidence", "cause"];
const state = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

function href(changes) {
  const next = { ...state(), page: "", open: "", ...changes };
  return "#" + new URLSearchParams(Object.entries(next).filter(([, v]) => v !== ""));
}

// Tests each distinct value once, however many rows hold it.
function rowTest(name, accept) {
  const { values, rows } = columns[name];
  const accepted = values.map(accept);
  return (row) => accepted[rows[row]];
}

// All the text that a case's line or its details show.
const SEARCHED = ["case", "flow", "verdict", "stage", "evidence", "about", "tags", "message", "culprit", "raisedIn", "unchecked",
  "fault", "worst", "traceback", "log", "cpuOps", "eagerOps", "losses", "changes", "unmet", "suiteFault", "runner",
  ...data.labelled.map(([, name]) => name)];
const lowerCase = new Map();

function searchTest(word) {
  const tests = SEARCHED.map((name) => {
    if (!lowerCase.has(name)) lowerCase.set(name, columns[name].values.map((v) => String(v).toLowerCase()));
    return rowTest(name, (_, index) => lowerCase.get(name)[index].includes(word));
  });
  const causes = data.causes.map(({ title, verdict, stage, fault, facts }) => `${title} ${verdict} at ${stage} ${fault} ${facts}`.toLowerCase().includes(word));
  return (row) => causes[numbers.cause[row]] || tests.some((test) => test(row));
}

const excluded = (view) => (view.without ?? "").split(",").filter(Boolean);

function filteredRows(view) {
  const tests = [];
  for (const name of ["flow", "verdict", "evidence"]) {
    if (view[name]) tests.push(rowTest(name, (v) => v === view[name]));
  }
  if (view.status === "partly") tests.push((row) => numbers.partlyChecked[row]);
  else if (view.status === "better") tests.push((row) => numbers.better[row]);
  else if (view.status) tests.push(rowTest("status", (v) => v === view.status));
  if (view.op) tests.push(rowTest("about", (v) => v.includes(view.op)));
  if (view.tag) tests.push(rowTest("tags", (v) => v.includes(view.tag)));
  for (const tag of excluded(view)) tests.push(rowTest("tags", (v) => !v.includes(tag)));
  if (view.cause) tests.push((row) => numbers.cause[row] === Number(view.cause));
  tests.push(...(view.q ?? "").toLowerCase().split(/\s+/).filter(Boolean).map(searchTest));
  const rows = [];
  for (let row = 0; row < total; row++) if (tests.every((test) => test(row))) rows.push(row);
  return rows;
}

function groupBy(rows, keyOf) {
  const groups = new Map();
  for (const row of rows) {
    const key = keyOf(row);
    if (!groups.has(key)) groups.set(key, []);
    groups.get(key).push(row);
  }
  return groups;
}

// Children become text nodes or stay elements: nothing on this page is ever parsed as HTML.
function el(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.flat(Infinity).filter((child) => child !== null && child !== undefined && child !== false));
  return element;
}

const formatter = new Intl.NumberFormat("en");
const integer = (n) => formatter.format(n);
const plural = (n, noun) => `${integer(n)} ${noun}${n === 1 ? "" : "s"}`;
const figure = (n) => (n === null ? "" : n !== 0 && (Math.abs(n) < 1e-3 || Math.abs(n) >= 1e5) ? n.toExponential(1) : String(Number(n.toPrecision(3))));
const link = (changes, ...children) => el("a", { href: href(changes) }, children);
// A link with an id gets the focus back when the page is drawn again.
const steadyLink = (id, ...rest) => Object.assign(link(...rest), { id });
const cell = (className, ...children) => el("td", { className }, children);
const quiet = (...children) => el("p", { className: "quiet" }, children);
const section = (id, title, ...children) => el("section", { id }, el("h2", { tabIndex: -1 }, title), children);
const mark = (name, text) => el("span", { className: `mark ${name}`, title: MARKS[name][1] }, `${MARKS[name][0]} ${text}`.trim());

// On a narrow screen a row is a card, and each of its cells carries its own heading.
function table(headings, rows) {
  const heads = headings.map((h) => (h instanceof HTMLTableCellElement ? h : el("th", {}, h)));
  const body = el("tbody", {}, rows);
  const labels = heads.map((head) => (head.querySelector("a") ?? head).firstChild?.textContent ?? "");
  for (const line of body.querySelectorAll("tr.card")) {
    for (const item of line.cells) item.dataset.label = labels[item.cellIndex];
  }
  return el("table", {}, el("thead", {}, el("tr", {}, heads)), body);
}

const numberHeading = (...children) => el("th", { className: "number" }, children);

function copyButton(text, label = "Copy command") {
  if (!text) return null;
  const button = el("button", { type: "button", title: text }, label);
  button.onclick = async () => {
    try {
      await navigator.clipboard.writeText(text);
      button.textContent = "Copied";
    } catch {
      prompt("Copy this command", text); // a page served over plain HTTP has no clipboard
    }
  };
  return button;
}
