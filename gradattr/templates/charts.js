"use strict";
// One target's plots as SVG. They draw summaries that were computed over every training row.

const WIDTH = 320;
const HEIGHT = 170;
const LEFT = 60; // room for the vertical axis and its title

function shape(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

function brief(number, digits = 4) {
  const [size, rounded] = [Math.abs(number), Number(number.toPrecision(digits))];
  if (size && (size < 1e-3 || size >= 1e6)) return rounded.toExponential();
  return size >= 1000 ? number.toLocaleString("en", { maximumFractionDigits: Math.max(0, digits - 4) }) : String(rounded);
}

function linearScale(values, from, to, isWhole = false) {
  let [low, high] = [Math.min(...values), Math.max(...values)];
  const margin = high === low ? Math.abs(low) / 10 || 1 : (high - low) * 0.04;
  [low, high] = [low && low - margin, high + margin];
  const unit = 10 ** Math.floor(Math.log10((high - low) / 5));
  const step = Math.max(isWhole ? 1 : 0, unit * [1, 2, 5, 10].find((factor) => factor * unit * 5 >= high - low));
  const first = Math.ceil(low / step);
  const ticks = Array.from({ length: Math.floor(high / step) - first + 1 }, (_, at) => (first + at) * step);
  // Enough digits to tell close ticks apart.
  const digits = Math.max(4, Math.ceil(Math.log10(Math.max(-low, high) / step)) + 1);
  return { ticks, digits, hasZero: low <= 0 && 0 <= high, at: (value) => from + ((value - low) / (high - low)) * (to - from) };
}

function logScale(low, high, from, to) {
  const factors = high / low > 300 ? [1] : [1, 3];
  const ticks = Array.from({ length: 10 }, (_, power) => factors.map((factor) => factor * 10 ** power)).flat();
  return {
    ticks: ticks.filter((tick) => low <= tick && tick <= high),
    at: (value) => from + (Math.log(value / low) / Math.log(high / low)) * (to - from),
  };
}

function canvas(x, label, height = HEIGHT) {
  const bottom = height - 32;
  const svg = shape("svg", { viewBox: `0 0 ${WIDTH} ${height}`, role: "img" });
  for (const tick of x.ticks) {
    svg.append(
      shape("line", { class: "rule", x1: x.at(tick), x2: x.at(tick), y1: 4, y2: bottom }),
      shape("text", { x: x.at(tick), y: bottom + 13, "text-anchor": "middle" }, brief(tick, x.digits)),
    );
  }
  svg.append(shape("text", { x: WIDTH - 8, y: height - 4, "text-anchor": "end" }, label));
  return svg;
}

function leftAxis(y, label) {
  const ticks = y.ticks.flatMap((tick) => [
    shape("line", { class: "rule", x1: LEFT, x2: WIDTH - 8, y1: y.at(tick), y2: y.at(tick) }),
    shape("text", { x: LEFT - 4, y: y.at(tick) + 4, "text-anchor": "end" }, brief(tick, y.digits)),
  ]);
  const transform = `translate(9 ${(HEIGHT - 28) / 2}) rotate(-90)`;
  return [...ticks, shape("text", { class: "vertical", transform, "text-anchor": "middle" }, label)];
}

function box(kind, left, right, top, bottom) {
  return shape("rect", { class: kind, x: left, y: top, width: Math.max(0.5, right - left), height: bottom - top });
}

function distributionChart({ range: [low, high], counts, band, reach, noise }, label) {
  const [bottom, most, extent] = [HEIGHT - 32, Math.max(...counts), reach || band];
  const x = linearScale([low, high, ...(extent ? [-extent, extent] : [])], LEFT, WIDTH - 8);
  // The rows that matter are the few in the tails.
  const isTall = most > 100;
  const y = isTall ? logScale(0.5, most * 1.2, bottom, 4) : linearScale([0, most], bottom, 4, true);
  const edge = (at) => x.at(low + ((high - low) * at) / counts.length);
  const svg = canvas(x, label);
  svg.append(...leftAxis(y, `number of rows${isTall ? " (log scale)" : ""}`));
  counts.forEach((count, at) => count && svg.append(box("mark", edge(at), edge(at + 1) - 0.4, y.at(count), bottom)));
  if (band) svg.append(box("band", x.at(-band), x.at(band), 4, bottom));
  for (const side of reach ? [-reach, reach] : []) {
    svg.append(shape("line", { class: "reach", x1: x.at(side), x2: x.at(side), y1: 4, y2: bottom }));
  }
  return { title: "Rows by score", svg, caption: noise };
}

function groupsChart(groups, spreads, label) {
  const height = Math.max(HEIGHT, 36 + 24 * spreads.length);
  const step = (height - 36) / spreads.length;
  const x = linearScale(spreads.flat(), 8, WIDTH - 8);
  const svg = canvas(x, label, height);
  if (x.hasZero) svg.append(shape("line", { class: "zero", x1: x.at(0), x2: x.at(0), y1: 4, y2: height - 32 }));
  const order = [...spreads.keys()].sort((a, b) => spreads[b][1] - spreads[a][1]);
  order.forEach((group, place) => {
    const [[low, mean, high], y, name] = [spreads[group], 10 + step * (place + 0.5), groups.names[group]];
    const line = shape(
      "g",
      {},
      shape("title", {}, `${name}\nrows: ${brief(groups.counts[group])}\nmean: ${brief(mean)}`),
      shape("text", { x: 8, y: y - 7 }, groups.labels[group]),
      box("range", x.at(low), x.at(high), y - 4, y + 4),
      shape("circle", { class: "mark", cx: x.at(mean), cy: y, r: 3.5 }),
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
  const y = linearScale(spreads.flat(), HEIGHT - 32, 4);
  const svg = canvas(x, `labelled tokens${isLog ? " (log scale)" : ""}`);
  const points = centres.map((centre, at) => [x.at(centre), ...spreads[at].map(y.at)]);
  svg.append(
    ...leftAxis(y, label),
    ...points.map(([across, low, , high]) => box("range", across - 4, across + 4, high, low)),
    shape("polyline", { class: "median", points: points.map(([across, , median]) => [across, median]).join(" ") }),
    ...points.map(([cx, , cy]) => shape("circle", { class: "mark", cx, cy, r: 3 })),
  );
  const caption = `${correlation} Dot: the median of rows of like length. Bar: their middle 80%.`;
  return { title: "Score against length", svg, caption };
}
