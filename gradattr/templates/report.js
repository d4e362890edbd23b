// The page's state and its tables. Data only ever enters the page as text nodes, never as markup.

const byId = (id) => document.getElementById(id);
const report = JSON.parse(byId("content").textContent);
const state = { target: report.targets[0], end: 0, sort: "rank", ascending: true, opened: new Set(Object.keys(report.explanations).map(Number)) };
const somePlace = placesOf(0)[0];

const COLUMNS = [
  { key: "rank", title: "Rank", kind: "number" },
  { key: "row", title: "Row", kind: "number" },
  { key: "score", title: "Score", kind: "number", text: (place) => `${place.written} ${place.error}`.trim() },
  { key: "sets", title: "Each TARGET", kind: "number" },
  { key: "group", title: report.groups?.by, kind: "words group" },
  { key: "length", title: "Tokens", kind: "number", hint: "Labelled tokens: those that carry the loss" },
  { key: "text", title: "Text", kind: "words text" },
].filter(({ key }) => somePlace[key] !== undefined);

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

function words(tag, text, className = "words") {
  return element(tag, { className, dir: "auto" }, text);
}

function pairs(lines) {
  return element("dl", {}, ...lines.flatMap(([name, text]) => [words("dt", name), words("dd", text)]));
}

function record({ fields, cut, text }) {
  const whole = fields?.length ? [pairs(fields)] : text ? [words("div", text)] : [];
  return cut ? [...whole, element("p", { className: "quiet" }, "Shortened to keep this file small.")] : whole;
}

function tint(strength) {
  return `rgb(${strength < 0 ? "220 90 40" : "50 125 220"} / ${0.7 * Math.abs(strength)})`;
}

function explanation(row) {
  const found = report.explanations[row];
  if (!found) return [];
  const tokens = found.words.map(([text, strength]) => {
    const token = element("span", {}, text.replaceAll("\n", "↵\n"));
    // By the square root, or one large share would leave all others blank.
    token.style.background = tint(Math.sign(strength) * Math.abs(strength) ** 0.5);
    return token;
  });
  return [element("div", { className: "tokens", dir: "auto" }, ...tokens), element("p", { className: "quiet" }, found.meaning)];
}

function folded(text) {
  return text.normalize("NFKC").toLowerCase();
}

function matches(query, texts, fields = []) {
  const all = folded([...texts, ...fields.map(([, text]) => text)].join("\n"));
  return folded(query).split(/\s+/).every((word) => all.includes(word));
}

function placesOf(end) {
  return state.target.ends[end].map(([row, written, error, isNoise, sets], at) => {
    // Written scores are rounded, and ranks know the order of those that look equal.
    const score = end ? at : -at;
    return { ...report.rows[row], rank: at + 1, row, score, written, error, isNoise, sets: sets || undefined };
  });
}

function compared(a, b) {
  const order = typeof a === "number" ? a - b : a.localeCompare(b, undefined, { numeric: true });
  return state.ascending ? order : -order;
}

function showTargets() {
  const buttons = report.targets.map((target) => {
    const button = element("button", {}, element("b", {}, target.name), words("div", target.text));
    button.onclick = () => (location.hash = `target-${target.number}`);
    return button;
  });
  byId("targets").append(...buttons);
  byId("chooser").hidden = buttons.length === 1;
  byId("target-search").oninput = ({ target: { value } }) => {
    report.targets.forEach(({ name, text, fields }, at) => (buttons[at].hidden = !matches(value, [name, text], fields)));
    byId("no-targets").hidden = buttons.some((button) => !button.hidden);
  };
}

function showTarget() {
  const named = report.targets.find(({ number }) => location.hash === `#target-${number}`);
  // Links to sections keep the target, and going back to the bare address gives the first again.
  const target = named ?? (location.hash ? state.target : report.targets[0]);
  if (target !== state.target) state.opened.clear();
  state.target = target;
  report.targets.forEach((other, at) => (byId("targets").children[at].ariaPressed = other === target));
  if (named) {
    byId("targets").children[report.targets.indexOf(named)].scrollIntoView({ block: "nearest" });
    scrollTo(0, 0);
  }
  byId("target-name").textContent = target.name;
  byId("target-record").replaceChildren(...record(target));
  const label = `${report.metric} score`;
  const charts = [
    distributionChart(target.distribution, label),
    report.groups && groupsChart(report.groups, target.groups, label),
    report.lengths && lengthChart(report.lengths, target.lengths, target.correlation),
  ];
  const figures = charts.filter(Boolean).map(({ title, svg, caption }) => {
    svg.ariaLabel = title;
    return element("figure", {}, element("h3", {}, title), svg, element("figcaption", {}, caption));
  });
  byId("charts").replaceChildren(...figures);
  showRanking();
}

function showControls() {
  const ends = report.ends.map((_, end) => element("button", { onclick: () => change({ end }) }));
  byId("ends").append(...ends);
  const headings = COLUMNS.map(({ key, title, kind, hint = "Sort by this column" }) => {
    const onclick = () => change({ sort: key, ascending: state.sort !== key || !state.ascending });
    return element("th", { className: kind }, element("button", { id: `sort-${key}`, title: hint, onclick }, title));
  });
  byId("ranking").tHead.append(element("tr", {}, ...headings));
  byId("row-search").oninput = showRanking;
}

function change(changes) {
  Object.assign(state, changes);
  showRanking();
}

function showRanking() {
  const query = byId("row-search").value.trim();
  const found = [0, 1].map((end) =>
    placesOf(end).filter(({ row, text, group, fields }) => matches(query, [row, text, group ?? ""], fields)),
  );
  [...byId("ends").children].forEach((button, end) => {
    const count = (query ? `${found[end].length} of ` : "") + state.target.ends[end].length;
    button.textContent = `${report.ends[end]} (${count})`;
    button.ariaPressed = end === state.end;
  });
  for (const { key } of COLUMNS) {
    byId(`sort-${key}`).parentNode.ariaSort = key !== state.sort ? null : state.ascending ? "ascending" : "descending";
  }
  const value = (place) => (state.sort === "sets" ? parseFloat(place.sets) : place[state.sort]);
  const places = found[state.end].sort((a, b) => compared(value(a), value(b)));
  byId("ranking").tBodies[0].replaceChildren(...places.flatMap(placeLines));
  byId("remarks").replaceChildren(...state.target.remarks[state.end].map((text) => element("p", {}, text)));
  const notes = [
    places.length ? "Click a row to open it." : "No listed row here matches.",
    places.some(({ error }) => error.startsWith("±")) && "After ± stands the standard error that the projection adds.",
    places.some(({ isNoise }) => isNoise) && "Scores in italics are within two standard errors of 0.",
    somePlace.sets && "Each TARGET's own score is given before its weight.",
  ];
  byId("ranking-note").textContent = notes.filter(Boolean).join(" ");
}

function placeLines(place) {
  const cells = COLUMNS.map(({ key, kind, text }) => words("td", text ? text(place) : place[key], kind));
  cells.forEach((cell, at) => (cell.dataset.title = COLUMNS[at].title)); // for narrow screens, which have no columns
  const line = element("tr", { className: place.isNoise ? "place noise" : "place", tabIndex: 0 }, ...cells);
  const whole = element("tr", { className: "record" }, element("td", { colSpan: cells.length }, ...explanation(place.row), ...record(place)));
  const show = () => (whole.hidden = !(line.ariaExpanded = state.opened.has(place.row)));
  const toggle = () => {
    if (!state.opened.delete(place.row)) state.opened.add(place.row);
    show();
  };
  line.onclick = () => getSelection().isCollapsed && toggle(); // or text could not be selected for copying
  line.onkeydown = ({ key }) => key === "Enter" && toggle();
  show();
  return [line, whole];
}

function showMap() {
  const { map, groups } = report;
  byId("map-section").hidden = byId("map-link").hidden = !map;
  if (!map) return;
  const most = Math.max(...map.means.flat().map(Math.abs)) || 1;
  const heading = ({ names, counts }, at, scope) =>
    element("th", { scope }, words("bdi", names[at]), element("span", { className: "quiet" }, ` (${brief(counts[at])})`));
  const cell = (mean, text) => {
    const node = element("td", {}, text);
    node.style.background = tint(mean / most);
    return node;
  };
  byId("map").append(
    element("tr", {}, element("th", {}), ...map.names.map((_, at) => heading(map, at, "col"))),
    ...map.means.map((means, at) =>
      element("tr", {}, heading(groups, at, "row"), ...means.map((mean, across) => cell(mean, map.texts[at][across]))),
    ),
  );
  byId("map-note").textContent =
    `The mean ${report.metric} score of all pairs, listed or not. Down: training rows by ${groups.by}. ` +
    `Across: targets by ${map.by}. In brackets: how many rows.`;
}

function showStores() {
  const stores = report.stores.map(({ name, lines }) => element("div", {}, words("h3", name), pairs(lines)));
  byId("stores").append(...stores);
  byId("version").textContent = `Written by gradattr ${report.version}.`;
}

document.title = byId("title").textContent = report.title;
byId("introduction").textContent = [report.introduction, ...report.limits].join(" ");
byId("findings").textContent = report.findings.join(" ");
showTargets();
showControls();
showTarget();
showMap();
showStores();
addEventListener("hashchange", showTarget);
