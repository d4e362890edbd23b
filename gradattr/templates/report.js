// The page's state and its tables. Data only ever enters the page as text nodes, never as markup.

const byId = (id) => document.getElementById(id);
const report = JSON.parse(byId("content").textContent);
const BY_RANK = { sort: "rank", ascending: true };
const MOST_MATCHES = 100;
const state = { target: null, end: 0, ...BY_RANK, opened: new Set() };
const somePlace = placesOf(report.targets[0], 0)[0];
const listings = listingsByRow();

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

function placesOf(target, end) {
  return target.ends[end].map(([row, written, error, isNoise, sets], at) => {
    // Written scores are rounded, and ranks know the order of those that look equal.
    const score = end ? at : -at;
    return { ...report.rows[row], rank: at + 1, row, score, written, error, isNoise, sets: sets || undefined };
  });
}

function listingsByRow() {
  const found = new Map();
  for (const target of report.targets) {
    for (const end of [0, 1]) {
      for (const { row, rank, written } of placesOf(target, end)) {
        if (!found.has(row)) found.set(row, []);
        found.get(row).push({ target, end, rank, written });
      }
    }
  }
  return found;
}

function addressOf(target, part) {
  return `#target-${target.number}${part ? `/${part}` : ""}`;
}

function listedFor(row) {
  if (report.targets.length === 1) return [];
  const items = listings.get(row).map(({ target, end, rank, written }) => {
    const link = element("a", { href: addressOf(target, `row-${row}`), title: target.text, dir: "auto" }, target.name);
    return element("li", {}, link, `: ${report.ends[end].toLowerCase()}, rank ${rank}, ${written}`);
  });
  return [element("h3", {}, "Listed for"), element("ul", { className: "listings" }, ...items)];
}

function compared(a, b) {
  const order = typeof a === "number" ? a - b : a.localeCompare(b, undefined, { numeric: true });
  return state.ascending ? order : -order;
}

function showTargets() {
  const buttons = report.targets.map((target) => {
    const button = element("button", {}, element("b", {}, target.name), words("div", target.text));
    button.onclick = () => (location.hash = addressOf(target));
    return button;
  });
  byId("targets").append(...buttons);
  byId("chooser").hidden = buttons.length === 1;
  byId("target-search").oninput = ({ target: { value } }) => {
    report.targets.forEach(({ name, text, fields }, at) => (buttons[at].hidden = !matches(value, [name, text], fields)));
    byId("no-targets").hidden = buttons.some((button) => !button.hidden);
  };
}

// An address is #target-2, which may go on with /map, /stores or /row-17.
function followAddress() {
  const [, number, part = ""] = location.hash.match(/^#target-([^/]*)(?:\/(.*))?$/) ?? [];
  const named = report.targets.find((target) => String(target.number) === number);
  const target = named ?? report.targets[0];
  const missing = [];
  if (number !== undefined && !named) missing.push(`Target ${number} is not in this report. This is ${target.name}.`);
  if (target !== state.target) showTarget(target);
  let place = named && { map: byId("map-section"), stores: byId("stores-section") }[part];
  if (named && part.startsWith("row-")) {
    place = openRow(Number(part.slice(4)));
    if (!place) missing.push(`Row ${part.slice(4)} is not listed for ${target.name}.`);
  }
  byId("missing").textContent = missing.join(" ");
  if (place instanceof Element) {
    place.focus();
    place.scrollIntoView();
  } else if (number !== undefined) {
    byId("targets").children[report.targets.indexOf(target)].scrollIntoView({ block: "nearest" });
    byId("target-name").focus();
    scrollTo(0, 0);
  }
}

function openRow(row) {
  const listing = listings.get(row)?.find(({ target }) => target === state.target);
  if (!listing) return null;
  byId("row-search").value = "";
  state.opened.add(row);
  showEnd(listing.end);
  return byId(`row-${row}`);
}

function showTarget(target) {
  Object.assign(state, { target, opened: new Set(Object.keys(report.explanations).map(Number)) });
  report.targets.forEach((other, at) => (byId("targets").children[at].ariaPressed = other === target));
  byId("map-link").href = addressOf(target, "map");
  byId("stores-link").href = addressOf(target, "stores");
  byId("target-name").textContent = target.name;
  byId("target-record").replaceChildren(...record(target));
  const label = `${report.metric} score`;
  const charts = [
    distributionChart(target.distribution, label),
    report.groups && groupsChart(report.groups, target.groups, label),
    report.lengths && lengthChart(report.lengths, target.lengths, target.correlation, label),
  ];
  const figures = charts.filter(Boolean).map(({ title, svg, caption }) => {
    svg.ariaLabel = title;
    return element("figure", {}, element("h3", {}, title), svg, element("figcaption", {}, caption));
  });
  byId("charts").replaceChildren(...figures);
  showRanking();
}

function showControls() {
  const ends = report.ends.map((_, end) => element("button", { onclick: () => showEnd(end) }));
  byId("ends").append(...ends);
  const headings = COLUMNS.map(({ key, title, kind, hint = "Sort by this column" }) => {
    const onclick = () => change({ sort: key, ascending: state.sort !== key || !state.ascending });
    return element("th", { className: kind }, element("button", { id: `sort-${key}`, title: hint, onclick }, title));
  });
  byId("ranking").tHead.append(element("tr", {}, ...headings));
  byId("row-search").oninput = showRanking;
  byId("skip").onclick = () => byId("target-name").focus();
}

function showEnd(end) {
  change(end === state.end ? {} : { end, ...BY_RANK });
}

function change(changes) {
  Object.assign(state, changes);
  showRanking();
}

function showRanking() {
  const query = byId("row-search").value.trim();
  const wanted = ({ row, text, group, fields }) => matches(query, [row, text, group ?? ""], fields);
  const found = [0, 1].map((end) => placesOf(state.target, end).filter(wanted));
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
  byId("ranking").tBodies[0].replaceChildren(...places.flatMap((place) => rowLines(place, COLUMNS)));
  const here = new Set(places.map(({ row }) => row));
  const others = query ? [...listings.keys()].filter((row) => !here.has(row)).sort((a, b) => a - b) : [];
  showElsewhere(others.map((row) => ({ ...report.rows[row], row })).filter(wanted));
  byId("remarks").replaceChildren(...state.target.remarks[state.end].map((text) => element("p", {}, text)));
  const notes = [
    places.length ? "Click a row, or press Enter on it, to open it." : "No listed row here matches.",
    places.some(({ error }) => error.startsWith("±")) &&
      "The number after ± is the standard error that the projection adds.",
    places.some(({ isNoise }) => isNoise) && "Scores in italics are within two standard errors of 0.",
    somePlace.sets && "Each TARGET's own score is given before its weight.",
  ];
  byId("ranking-note").textContent = notes.filter(Boolean).join(" ");
}

function showElsewhere(rows) {
  const columns = COLUMNS.filter(({ key }) => ["row", "group", "text"].includes(key));
  const shown = rows.length > MOST_MATCHES ? `the first ${MOST_MATCHES} of ${rows.length}` : rows.length;
  byId("elsewhere-section").hidden = !rows.length;
  byId("elsewhere-title").textContent = `Matches in the other lists (${shown})`;
  byId("elsewhere").tBodies[0].replaceChildren(...rows.slice(0, MOST_MATCHES).flatMap((row) => rowLines(row, columns)));
}

function rowLines(place, columns) {
  const cells = columns.map(({ key, kind, text }) => words("td", text ? text(place) : place[key], kind));
  cells.forEach((cell, at) => (cell.dataset.title = columns[at].title)); // for narrow screens, which have no columns
  const className = place.isNoise ? "place noise" : "place";
  const line = element("tr", { id: `row-${place.row}`, className, tabIndex: 0 }, ...cells);
  const details = element("td", { colSpan: cells.length });
  const whole = element("tr", { className: "record" }, details);
  const show = () => {
    const isOpen = state.opened.has(place.row);
    [line.ariaExpanded, whole.hidden] = [isOpen, !isOpen];
    details.replaceChildren(...(isOpen ? [...explanation(place.row), ...record(place), ...listedFor(place.row)] : []));
  };
  const toggle = () => {
    if (!state.opened.delete(place.row)) state.opened.add(place.row);
    show();
  };
  line.onclick = () => getSelection().isCollapsed && toggle(); // or text could not be selected for copying
  line.addEventListener("keydown", ({ key }) => key === "Enter" && toggle());
  show();
  return [line, whole];
}

function showMap() {
  const { map, groups } = report;
  byId("map-section").hidden = byId("map-link").hidden = !map;
  if (!map) return;
  const [low, high] = [Math.min(...map.means.flat()), Math.max(...map.means.flat())];
  // Means of one sign are shaded from the smallest, or close ones would all look the same.
  const [least, most] = [Math.max(0, low, -high), Math.max(-low, high)];
  const heading = ({ names, labels, counts }, at, scope) =>
    element("th", { scope, title: names[at] }, words("bdi", labels[at]), element("span", { className: "quiet" }, ` (${brief(counts[at])})`));
  const cell = (mean, text) => {
    const node = element("td", {}, text);
    node.style.background = tint((Math.sign(mean) * (Math.abs(mean) - least)) / (most - least || 1));
    return node;
  };
  byId("map").append(
    element("tr", {}, element("th", {}), ...map.names.map((_, at) => heading(map, at, "col"))),
    ...map.means.map((means, at) =>
      element("tr", {}, heading(groups, at, "row"), ...means.map((mean, across) => cell(mean, map.texts[at][across]))),
    ),
  );
  const key = [0, 1, 2, 3, 4].map((at) => low + ((high - low) * at) / 4).map((mean) => cell(mean, brief(mean, 3)));
  byId("map-key").append(element("tr", {}, element("th", {}, "Colours"), ...key));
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
showMap();
showStores();
followAddress();
addEventListener("hashchange", followAddress);
// A link to the address that is already shown raises no event.
addEventListener("click", ({ target }) => target.closest("a")?.hash === location.hash && followAddress());
