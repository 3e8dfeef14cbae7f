
// The search for ranks. Each element with `data-ranks` says which it is about, as in "0-3,7".
const search = document.getElementById("rank-search");
const FIRST_ENTRIES = 6;
const MOST_NUMBERS = 2048;

function spansIn(text) {
  const spans = (text.match(/\d+(\s*-\s*\d+)?/g) ?? []).map((span) => span.split("-").map(Number));
  return spans.map(([low, high = low]) => [low, high]);
}

function ranksIn(text) {
  return spansIn(text).flatMap(([low, high]) => Array.from({ length: high - low + 1 }, (_, at) => low + at));
}

const entries = [...document.querySelectorAll("#rank-entries > details")].map((node) => ({
  node,
  ranks: ranksIn(node.dataset.ranks),
  words: [...node.querySelectorAll("em, .state, dl > div")].map((part) => part.textContent.toLowerCase()),
}));

function matching(query) {
  if (!/^(ranks?)?[\d\s,-]+$/.test(query)) {
    // What a rank is doing now goes before what it did earlier.
    const now = (entry) => entry.words.some((text) => !text.startsWith("last calls") && text.includes(query));
    const ever = (entry) => entry.words.some((text) => text.includes(query));
    return entries.filter(entries.some(now) ? now : ever).map((entry) => [entry, entry.ranks]);
  }
  const spans = spansIn(query);
  const isWanted = (rank) => spans.some(([low, high]) => low <= rank && rank <= high);
  return entries.map((entry) => [entry, entry.ranks.filter(isWanted)]).filter(([, ranks]) => ranks.length);
}

function outputButton(rank) {
  const panes = [...document.querySelectorAll("#output details[data-ranks]")];
  const pane = panes.find((each) => ranksIn(each.dataset.ranks).includes(rank));
  if (!pane) return [];
  const button = element("button", "Show its output");
  button.addEventListener("click", () => {
    for (let at = pane; at; at = at.parentElement.closest("details")) at.open = true;
    pane.querySelector("summary").focus();
    pane.scrollIntoView();
  });
  return [button];
}

function lookUp() {
  const query = search.value.trim().toLowerCase();
  const found = query ? matching(query) : [];
  const shown = new Set(query ? found.map(([entry]) => entry) : entries.slice(0, FIRST_ENTRIES));
  const ranks = found.flatMap(([, own]) => own).sort((a, b) => a - b);
  for (const entry of entries) {
    entry.node.hidden = !shown.has(entry);
    entry.node.open = found.length === 1 && shown.has(entry);
  }
  for (const row of document.querySelectorAll("#timeline tr[data-ranks]")) {
    row.classList.toggle("found", ranks.length === 1 && ranksIn(row.dataset.ranks).includes(ranks[0]));
  }
  const hidden = entries.length - shown.size;
  const status = ["No rank matches.", `Rank ${ranks[0]}:`][ranks.length] ?? `${ranks.length.toLocaleString("en")} ranks:`;
  document.getElementById("rank-status").textContent = query ? status : hidden ? `Search to see ${hidden} more sets.` : "";
  const numbers = ranks.slice(0, MOST_NUMBERS).map((rank) => setButton(rank, rank));
  if (ranks.length > MOST_NUMBERS) numbers.push(setButton("the rest", ranks.slice(MOST_NUMBERS).join()));
  document.getElementById("rank-numbers").replaceChildren(...(ranks.length === 1 ? outputButton(ranks[0]) : numbers));
}

if (search) {
  search.addEventListener("input", lookUp);
  for (const { node, ranks } of entries) {
    const fill = () => {
      const stack = document.getElementById(node.dataset.stack);
      if (ranks.length > 1) node.append(element("p", setButton(`List all ${ranks.length}`, node.dataset.ranks)));
      if (stack) node.append(stack.content.cloneNode(true));
    };
    node.addEventListener("toggle", fill, { once: true });
  }
  document.addEventListener("click", (event) => {
    const set = event.target.closest("button.set");
    if (!set) return;
    search.value = set.dataset.ranks;
    lookUp();
    search.focus({ preventScroll: true });
    document.getElementById("ranks").scrollIntoView();
  });
  lookUp();
}
