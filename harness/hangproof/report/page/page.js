"use strict";
// Users' text reaches the page as text nodes only.
const calls = [...document.querySelectorAll("#timeline td > button")];
const detail = document.getElementById("detail");

function element(name, ...children) {
  const made = document.createElement(name);
  made.append(...children);
  return made;
}

function setButton(text, ranks) {
  const button = element("button", text);
  button.className = "set";
  button.dataset.ranks = ranks;
  return button;
}

function select(button) {
  for (const other of calls) {
    other.tabIndex = other === button ? 0 : -1; // one stop for Tab, however long the timeline is
    other.setAttribute("aria-pressed", other === button);
  }
  const stored = document.getElementById(`call-${button.dataset.call}`);
  const [title, facts] = stored ? JSON.parse(stored.content.textContent) : [button.innerText, []];
  const stack = stored && document.getElementById(`stack-${stored.dataset.stack}`);
  const list = facts.map(([name, value, ranks]) =>
    element("div", element("dt", name), element("dd", ranks ? setButton(value, ranks) : value)),
  );
  detail.replaceChildren(
    element("div", element("h3", title), element("dl", ...list)),
    element("div", stack ? stack.content.cloneNode(true) : "Its stack was left out, to keep the page small."),
  );
}

function neighbour(button, key) {
  const cell = button.parentElement;
  const row = [...cell.parentElement.querySelectorAll("td > button")];
  const at = row.indexOf(button);
  if (key !== "ArrowUp" && key !== "ArrowDown") {
    return { ArrowLeft: row[at - 1], ArrowRight: row[at + 1], Home: row[0], End: row.at(-1) }[key];
  }
  const next = key === "ArrowUp" ? "previousElementSibling" : "nextElementSibling";
  const distance = (other) => Math.abs(other.parentElement.cellIndex - cell.cellIndex);
  for (let line = cell.parentElement[next]; line; line = line[next]) {
    const [nearest] = [...line.querySelectorAll("td > button")].sort((a, b) => distance(a) - distance(b));
    if (nearest) return nearest;
  }
  return undefined;
}

for (const button of calls) {
  button.setAttribute("aria-controls", "detail");
  button.addEventListener("click", () => select(button));
  button.addEventListener("keydown", (event) => {
    const target = !event.altKey && !event.metaKey && neighbour(button, event.key);
    if (!target) return;
    event.preventDefault();
    select(target);
    target.focus();
  });
}

const selectors = [".blamed .diverges", ".diverges", ".waits", ".fault"];
const first = selectors.map((s) => document.querySelector(`#timeline tbody ${s}`)).find(Boolean) ?? calls.at(-1);
if (first) {
  select(first);
  // Start at the edge of a heading: "19 times", cut in two, would read "9 times".
  const scroller = document.querySelector(".scroller");
  const labels = scroller.querySelector("th.ranks").offsetWidth;
  const cell = first.parentElement;
  const edges = [...scroller.querySelectorAll("thead tr:last-child th")].map((th) => th.offsetLeft - labels);
  const wanted = Math.min(cell.offsetLeft - labels - 120, scroller.scrollWidth - scroller.clientWidth);
  const least = cell.offsetLeft + cell.offsetWidth - scroller.clientWidth;
  const fitting = edges.filter((edge) => edge >= least);
  scroller.style.scrollPaddingLeft = `${labels}px`;
  scroller.scrollLeft = fitting.findLast((edge) => edge <= wanted) ?? Math.min(...fitting, cell.offsetLeft - labels);
}

// A pane that starts open may have had its `toggle` before this script ran, and a hidden one cannot be scrolled.
const toEnd = (within) => within.querySelectorAll("pre").forEach((pre) => (pre.scrollTop = pre.scrollHeight));
for (const output of document.querySelectorAll("#output details")) {
  output.addEventListener("toggle", () => output.open && toEnd(output));
  if (output.open) toEnd(output);
}
