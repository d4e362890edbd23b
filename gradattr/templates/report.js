// The ranking report's state, address and tables. ui/report.py writes the JSON that it shows.

const report = JSON.parse(byId("content").textContent);
const ENDS = ["highest", "lowest"]; // of a ranking, as the address names them
const BY_RANK = { sortKey: "rank", ascending: true };
const MAX_OTHER_MATCHES = 100;
const state = { target: null, end: 0, ...BY_RANK, openRows: new Set() };
const firstEntry = entriesOf(report.targets[0], 0)[0];
const listings = listingsByRow();

const COLUMNS = [
  { key: "rank", title: "Rank", className: "number" },
  { key: "row", title: "Row", className: "number" },
  { key: "score", title: "Score", className: "number", format: (entry) => `${entry.scoreText} ${entry.error}`.trim() },
  { key: "sets", title: "Each TARGET", className: "number sets" },
  { key: "group", title: report.groups?.by, className: "user-text group" },
  { key: "length", title: "Tokens", className: "number", hint: "Labelled tokens: those that carry the loss" },
  { key: "text", title: "Text", className: "user-text text" },
].filter(({ key }) => firstEntry[key] !== undefined);
// A row from another list has no rank or score in this one.
const OTHER_COLUMNS = COLUMNS.filter(({ key }) => ["row", "group", "text"].includes(key));

// The rows at one end of a target's ranking, with everything that the table shows about them.
function entriesOf(target, end) {
  return target.ends[end].map(([row, scoreText, error, isNoise, sets], index) => {
    // The printed scores are rounded, so sorting by score uses the rank, which also orders those that look equal.
    const score = end ? index : -index;
    return { ...report.rows[row], rank: index + 1, row, score, scoreText, error, isNoise, sets: sets || undefined };
  });
}

// Maps each row number to every place where it is listed.
function listingsByRow() {
  const byRow = new Map();
  for (const target of report.targets) {
    for (const end of ENDS.keys()) {
      for (const { row, rank, scoreText } of entriesOf(target, end)) {
        if (!byRow.has(row)) byRow.set(row, []);
        byRow.get(row).push({ target, end, rank, scoreText });
      }
    }
  }
  return byRow;
}

// An address is #target-2, which may go on with /lowest, /row-17, /map or /stores.
function addressOf(target, part) {
  return `#target-${target.number}${part ? `/${part}` : ""}`;
}

// Makes the address name the row that was opened last in the list on show, or else that list.
function updateAddress() {
  const listed = new Set(state.target.ends[state.end].map(([row]) => row));
  const row = [...state.openRows].findLast((open) => listed.has(open));
  history.replaceState(null, "", addressOf(state.target, row === undefined ? ENDS[state.end] : `row-${row}`));
}

function followAddress() {
  const [, number, part = ""] = location.hash.match(/^#target-([^/]*)(?:\/(.*))?$/) ?? [];
  const named = report.targets.find((target) => String(target.number) === number);
  const target = named ?? report.targets[0];
  if (target !== state.target) showTarget(target);
  let [destination, problem] = [null, ""];
  if (!named && number !== undefined) {
    problem = `Target ${number} is not in this report. This is ${target.name}.`;
  } else if (part.startsWith("row-")) {
    destination = openRow(Number(part.slice(4)));
    if (!destination) problem = `Row ${part.slice(4)} is not listed for ${target.name}.`;
  } else if (part === "map" || part === "stores") {
    destination = byId(`${part}-section`);
  } else {
    showEnd(part === "lowest" ? 1 : 0);
  }
  byId("missing").textContent = problem;
  if (number === undefined) return;
  byId("targets").children[report.targets.indexOf(target)].scrollIntoView({ block: "nearest" });
  (destination ?? byId("target-name")).focus();
  if (destination) destination.scrollIntoView();
  else scrollTo(0, 0);
}

// Returns the row's line in the table, or null if the current target does not list it.
function openRow(row) {
  const listing = listings.get(row)?.find(({ target }) => target === state.target);
  if (!listing) return null;
  byId("row-search").value = "";
  state.openRows.add(row);
  showEnd(listing.end);
  return byId(`row-${row}`);
}

function showTargetList() {
  const buttons = report.targets.map((target) => {
    const onclick = () => (location.hash = addressOf(target, state.end ? ENDS[state.end] : ""));
    return element("button", { onclick }, element("b", {}, target.name), userText("div", target.text));
  });
  byId("targets").append(...buttons);
  byId("chooser").hidden = buttons.length === 1;
  byId("target-search").oninput = () => {
    const matches = matcher(byId("target-search").value);
    report.targets.forEach((target, index) => (buttons[index].hidden = !matches(target)));
    byId("no-targets").hidden = buttons.some((button) => !button.hidden);
  };
  byId("skip").onclick = () => byId("target-name").focus();
}

function showTarget(target) {
  Object.assign(state, { target, openRows: new Set() });
  report.targets.forEach((other, index) => (byId("targets").children[index].ariaPressed = other === target));
  byId("map-link").href = addressOf(target, "map");
  byId("stores-link").href = addressOf(target, "stores");
  byId("target-name").textContent = target.name;
  byId("target-preview").textContent = target.text;
  byId("target-text").replaceChildren(...fullText(target));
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
  for (const end of ENDS.keys()) {
    const onclick = () => {
      showEnd(end);
      updateAddress();
    };
    byId("ends").append(element("button", { onclick }));
  }
  const headings = COLUMNS.map(({ key, title, className, hint = "Sort by this column" }) => {
    const onclick = () => {
      Object.assign(state, { sortKey: key, ascending: state.sortKey !== key || !state.ascending });
      showRanking();
    };
    return element("th", { className }, element("button", { id: `sort-${key}`, title: hint, onclick }, title));
  });
  byId("ranking").tHead.append(element("tr", {}, ...headings));
  const otherHeadings = OTHER_COLUMNS.map(({ title, className }) => element("th", { className }, title));
  byId("elsewhere").tHead.append(element("tr", {}, ...otherHeadings));
  byId("row-search").oninput = showRanking;
}

function showEnd(end) {
  if (end !== state.end) Object.assign(state, { end, ...BY_RANK });
  showRanking();
}

function compareEntries(first, second) {
  const [a, b] = [first, second].map((entry) => (state.sortKey === "sets" ? parseFloat(entry.sets) : entry[state.sortKey]));
  const order = typeof a === "number" ? a - b : a.localeCompare(b, undefined, { numeric: true });
  return state.ascending ? order : -order;
}

function showRanking() {
  const query = byId("row-search").value.trim();
  const matches = matcher(query);
  const matchesByEnd = ENDS.map((_, end) => entriesOf(state.target, end).filter(matches));
  [...byId("ends").children].forEach((button, end) => {
    const count = (query ? `${matchesByEnd[end].length} of ` : "") + state.target.ends[end].length;
    button.textContent = `${report.ends[end]} (${count})`;
    button.ariaPressed = end === state.end;
  });
  const direction = state.ascending ? "ascending" : "descending";
  for (const { key } of COLUMNS) byId(`sort-${key}`).parentNode.ariaSort = key === state.sortKey ? direction : null;

  const entries = matchesByEnd[state.end].sort(compareEntries);
  byId("ranking").tBodies[0].replaceChildren(...entries.flatMap((entry) => tableLines(entry, COLUMNS)));
  const shown = new Set(entries.map(({ row }) => row));
  const otherRows = query ? [...listings.keys()].filter((row) => !shown.has(row)).sort((a, b) => a - b) : [];
  showOtherMatches(otherRows.map((row) => ({ ...report.rows[row], row })).filter(matches));

  byId("remarks").replaceChildren(...state.target.remarks[state.end].map((text) => element("p", {}, text)));
  const notes = [
    entries.length ? "Click a row, or press Enter on it, to open it." : "No row in this list matches.",
    entries.some(({ error }) => error.startsWith("±")) &&
      "The number after ± is the standard error that the projection adds.",
    entries.some(({ isNoise }) => isNoise) && "Scores in italics are within two standard errors of 0.",
    firstEntry.sets && "Each TARGET's own score is given before its weight.",
  ];
  byId("ranking-note").textContent = notes.filter(Boolean).join(" ");
}

function showOtherMatches(entries) {
  const shown = entries.slice(0, MAX_OTHER_MATCHES);
  const count = entries.length > shown.length ? `the first ${shown.length} of ${entries.length}` : entries.length;
  byId("elsewhere-section").hidden = !entries.length;
  byId("elsewhere-title").textContent = `Matches in the other lists (${count})`;
  byId("elsewhere").tBodies[0].replaceChildren(...shown.flatMap((entry) => tableLines(entry, OTHER_COLUMNS)));
}

// Returns the row's line in a table, and the line under it that holds its full text while it is open.
function tableLines(entry, columns) {
  const cells = columns.map(({ key, title, className, format }) => {
    const cell = userText("td", format ? format(entry) : entry[key], className);
    cell.dataset.title = title; // for narrow screens, which have no columns
    return cell;
  });
  const className = entry.isNoise ? "row noise" : "row";
  const line = element("tr", { id: `row-${entry.row}`, className, tabIndex: 0 }, ...cells);
  const detailsCell = element("td", { colSpan: cells.length });
  const detailsLine = element("tr", { className: "details" }, detailsCell);
  const showDetails = () => {
    const isOpen = state.openRows.has(entry.row);
    line.ariaExpanded = isOpen;
    detailsLine.hidden = !isOpen;
    detailsCell.replaceChildren(...(isOpen ? [...fullText(entry), ...listingLinks(entry.row)] : []));
  };
  const toggle = () => {
    if (!state.openRows.delete(entry.row)) state.openRows.add(entry.row);
    showDetails();
    updateAddress();
  };
  line.onclick = () => getSelection().isCollapsed && toggle(); // a click that selects text must not close the row
  line.addEventListener("keydown", ({ key }) => key === "Enter" && toggle());
  showDetails();
  return [line, detailsLine];
}

function listingLinks(row) {
  const items = listings.get(row).map(({ target, end, rank, scoreText }) => {
    const link = element("a", { href: addressOf(target, `row-${row}`), title: target.text, dir: "auto" }, target.name);
    return element("li", {}, link, `: ${report.ends[end].toLowerCase()}, rank ${rank}, ${scoreText}`);
  });
  return [element("h3", {}, "Listed for"), element("ul", { className: "listings" }, ...items)];
}

function showMap() {
  const { map, groups } = report;
  byId("map-section").hidden = byId("map-link").hidden = !map;
  if (!map) return;
  const [low, high] = [Math.min(...map.means.flat()), Math.max(...map.means.flat())];
  // Means of one sign are shaded from the smallest, or close ones would all look the same.
  const [palest, darkest] = [Math.max(0, low, -high), Math.max(-low, high)];
  const cell = (mean, text) => {
    const node = element("td", {}, text);
    const opacity = (0.7 * (Math.abs(mean) - palest)) / (darkest - palest || 1);
    node.style.background = `rgb(var(${mean < 0 ? "--orange" : "--blue"}) / ${opacity})`;
    return node;
  };
  const heading = ({ names, labels, counts }, index, scope) => {
    const count = element("span", { className: "quiet" }, ` (${formatNumber(counts[index])})`);
    return element("th", { scope, title: names[index] }, userText("bdi", labels[index]), count);
  };
  byId("map").append(
    element("tr", {}, element("th", {}), ...map.names.map((_, column) => heading(map, column, "col"))),
    ...map.means.map((means, group) => {
      const cells = means.map((mean, column) => cell(mean, map.texts[group][column]));
      return element("tr", {}, heading(groups, group, "row"), ...cells);
    }),
  );
  const keyMeans = [0, 0.25, 0.5, 0.75, 1].map((share) => low + (high - low) * share);
  const keyCells = keyMeans.map((mean) => cell(mean, formatNumber(mean, 3)));
  byId("map-key").append(element("tr", {}, element("th", {}, "Colours"), ...keyCells));
  byId("map-note").textContent =
    `The mean ${report.metric} score of all pairs, listed or not. Down: training rows by ${groups.by}. ` +
    `Across: targets by ${map.by}. In brackets: how many rows.`;
}

function showStores() {
  const stores = report.stores.map(({ name, lines }) => element("div", {}, userText("h3", name), definitionList(lines)));
  byId("stores").append(...stores);
}

byId("introduction").textContent = [report.introduction, ...report.limits].join(" ");
showTargetList();
showControls();
showMap();
showStores();
followAddress();
// Once the target's text has scrolled out of view, the bar above the rows shows its start.
new IntersectionObserver((changes) => {
  byId("target-bar").classList.toggle("scrolled", !changes.at(-1).isIntersecting);
}).observe(byId("target-text"));
addEventListener("hashchange", followAddress);
// A link to the current address raises no hashchange event.
addEventListener("click", ({ target }) => target.closest("a")?.hash === location.hash && followAddress());
