// One target's plots as SVG. They draw summaries that were computed over every training row.

const WIDTH = 320;
const HEIGHT = 170;
const LEFT = 60; // room for the vertical axis and its title
const BOTTOM = 32; // and for the horizontal one

function svgElement(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

function formatNumber(number, digits = 4) {
  const [size, rounded] = [Math.abs(number), Number(number.toPrecision(digits))];
  if (size && (size < 1e-3 || size >= 1e6)) return rounded.toExponential();
  return size >= 1000 ? number.toLocaleString("en", { maximumFractionDigits: Math.max(0, digits - 4) }) : String(rounded);
}

// A scale has `ticks`, and `toPixel`, which maps values onto the pixels between `from` and `to`.
function linearScale(values, from, to, wholeTicks = false) {
  let [low, high] = [Math.min(...values), Math.max(...values)];
  const margin = high === low ? Math.abs(low) / 10 || 1 : (high - low) * 0.04;
  [low, high] = [low && low - margin, high + margin];
  const unit = 10 ** Math.floor(Math.log10((high - low) / 5));
  const step = Math.max(wholeTicks ? 1 : 0, unit * [1, 2, 5, 10].find((factor) => factor * unit * 5 >= high - low));
  const first = Math.ceil(low / step);
  const ticks = Array.from({ length: Math.floor(high / step) - first + 1 }, (_, index) => (first + index) * step);
  // Enough digits to tell close ticks apart.
  const digits = Math.max(4, Math.ceil(Math.log10(Math.max(-low, high) / step)) + 1);
  const toPixel = (value) => from + ((value - low) / (high - low)) * (to - from);
  return { ticks, digits, toPixel };
}

function logScale(low, high, from, to) {
  const factors = high / low > 300 ? [1] : [1, 3];
  const ticks = Array.from({ length: 10 }, (_, power) => factors.map((factor) => factor * 10 ** power)).flat();
  return {
    ticks: ticks.filter((tick) => low <= tick && tick <= high),
    toPixel: (value) => from + (Math.log(value / low) / Math.log(high / low)) * (to - from),
  };
}

function verticalLine(className, x, top, bottom) {
  return svgElement("line", { class: className, x1: x, x2: x, y1: top, y2: bottom });
}

// The grid lines are drawn in each [top, bottom] range of `lanes`.
function chartWithBottomAxis(x, label, height = HEIGHT, lanes = [[4, height - BOTTOM]]) {
  const svg = svgElement("svg", { viewBox: `0 0 ${WIDTH} ${height}`, role: "img" });
  for (const tick of x.ticks) {
    const position = { x: x.toPixel(tick), y: height - BOTTOM + 13, "text-anchor": "middle" };
    svg.append(
      ...lanes.map(([top, bottom]) => verticalLine(tick ? "grid" : "zero", position.x, top, bottom)),
      svgElement("text", position, formatNumber(tick, x.digits)),
    );
  }
  svg.append(svgElement("text", { x: WIDTH - 8, y: height - 4, "text-anchor": "end" }, label));
  return svg;
}

function leftAxis(y, label) {
  const ticks = y.ticks.flatMap((tick) => [
    svgElement("line", { class: "grid", x1: LEFT, x2: WIDTH - 8, y1: y.toPixel(tick), y2: y.toPixel(tick) }),
    svgElement("text", { x: LEFT - 4, y: y.toPixel(tick) + 4, "text-anchor": "end" }, formatNumber(tick, y.digits)),
  ]);
  const transform = `translate(9 ${(HEIGHT - 28) / 2}) rotate(-90)`;
  return [...ticks, svgElement("text", { class: "vertical", transform, "text-anchor": "middle" }, label)];
}

function rectangle(className, left, right, top, bottom) {
  return svgElement("rect", { class: className, x: left, y: top, width: Math.max(0.5, right - left), height: bottom - top });
}

function distributionChart({ range: [low, high], counts, band, reach, noise }, label) {
  const bottom = HEIGHT - BOTTOM;
  const tallest = Math.max(...counts);
  const extent = reach || band;
  const x = linearScale([low, high, ...(extent ? [-extent, extent] : [])], LEFT, WIDTH - 8);
  // The rows that matter are the few in the tails, and a linear scale would hide them.
  const isLog = tallest > 100;
  const y = isLog ? logScale(0.5, tallest * 1.2, bottom, 4) : linearScale([0, tallest], bottom, 4, true);
  const edge = (index) => x.toPixel(low + ((high - low) * index) / counts.length);
  const svg = chartWithBottomAxis(x, label);
  svg.append(...leftAxis(y, `number of rows${isLog ? " (log scale)" : ""}`));
  counts.forEach((count, index) => count && svg.append(rectangle("mark", edge(index), edge(index + 1) - 0.4, y.toPixel(count), bottom)));
  if (band) svg.append(rectangle("noise-band", x.toPixel(-band), x.toPixel(band), 4, bottom));
  for (const side of reach ? [-reach, reach] : []) {
    svg.append(verticalLine("noise-limit", x.toPixel(side), 4, bottom));
  }
  return { title: "Rows by score", svg, caption: noise };
}

function groupsChart(groups, spreads, label) {
  const height = Math.max(HEIGHT, BOTTOM + 30 * spreads.length);
  const step = (height - BOTTOM) / spreads.length;
  const x = linearScale(spreads.flat(), 8, WIDTH - 8);
  const byMean = [...spreads.keys()].sort((a, b) => spreads[b][1] - spreads[a][1]);
  // Each group's name is above its bar, and the lines stop short of it.
  const lanes = byMean.map((_, index) => [step * index + 16, step * (index + 1) - 1]);
  const svg = chartWithBottomAxis(x, label, height, lanes);
  byMean.forEach((group, index) => {
    const [low, mean, high] = spreads[group];
    const [top, bottom] = lanes[index];
    const y = (top + bottom) / 2;
    const tooltip = `${groups.names[group]}\nrows: ${formatNumber(groups.counts[group])}\nmean: ${formatNumber(mean)}`;
    const line = svgElement(
      "g",
      {},
      svgElement("title", {}, tooltip),
      svgElement("text", { x: 8, y: top - 5 }, groups.labels[group]),
      rectangle("range", x.toPixel(low), x.toPixel(high), y - 4, y + 4),
      svgElement("circle", { class: "mark", cx: x.toPixel(mean), cy: y, r: 3.5 }),
    );
    svg.append(line);
  });
  return { title: `Score by ${groups.by}`, svg, caption: "Dot: the mean. Bar: the middle 80% of the group's rows." };
}

function lengthChart({ centres, wide }, spreads, correlation, label) {
  const [shortest, longest] = [centres[0], centres.at(-1)];
  const isLog = wide && longest > 10 * shortest;
  const x = isLog
    ? logScale(shortest / 1.2, longest * 1.2, LEFT, WIDTH - 8)
    : linearScale([shortest - 1, longest + 1], LEFT, WIDTH - 8, true);
  const y = linearScale(spreads.flat(), HEIGHT - BOTTOM, 4);
  const svg = chartWithBottomAxis(x, `labelled tokens${isLog ? " (log scale)" : ""}`);
  const points = centres.map((centre, index) => [x.toPixel(centre), ...spreads[index].map(y.toPixel)]);
  svg.append(
    ...leftAxis(y, label),
    ...points.map(([left, low, , high]) => rectangle("range", left - 4, left + 4, high, low)),
    svgElement("polyline", { class: "median", points: points.map(([left, , median]) => [left, median]).join(" ") }),
    ...points.map(([cx, , cy]) => svgElement("circle", { class: "mark", cx, cy, r: 3 })),
  );
  const caption = `${correlation} Dot: the median of rows of similar length. Bar: their middle 80%.`;
  return { title: "Score against length", svg, caption };
}
