// The map of workers × rounds. The most suspect workers keep named rows, and a crowd shares what is left.

const ROW_HEIGHT = 15, MOST_NAMED_ROWS = 40, NAMED_ROWS_IN_A_CROWD = 14, CROWD_HEIGHT = 260;
const PLANES = ["kept", "differs", "clipped", "flagged", "refused", "missing"];
// From a score at the round's median to the hottest one.
const RAMPS = {
  kept: ["#d9e6f7", "#17488f"],
  differs: ["#bfe8d8", "#0b6b50"],
  clipped: ["#f7d78c", "#b87400"],
  flagged: ["#f2938a", "#9e1420"],
  refused: [REFUSED.colour, REFUSED.colour],
  missing: [MISSING.colour, MISSING.colour],
};
const RAMP_CHANNELS = PLANES.map((plane) =>
  RAMPS[plane].map((colour) => [1, 3, 5].map((at) => parseInt(colour.slice(at, at + 2), 16))));

const mapLegend = () => legend([
  ...OUTCOMES.map(({ label }) => ({ label, kind: "ramp", colour: `linear-gradient(90deg,${RAMPS[label]})` })), REFUSED, MISSING,
]);

/** Rounds by outcome, and the mean heat, of some workers over columns `first` to `last`. */
function gather(map, workers, first, last) {
  const counts = PLANES.map(() => 0);
  let heat = 0;
  for (const { row } of workers) {
    for (let cell = row * map.ends.length + first; cell <= row * map.ends.length + last; cell++) {
      const here = PLANES.map((plane) => map.planes[plane][cell]);
      here.forEach((count, index) => (counts[index] += count));
      heat += map.planes.heat[cell] * sum(here.slice(0, OUTCOMES.length));
    }
  }
  return { counts, heat: heat / map.heatSteps / (sum(counts.slice(0, OUTCOMES.length)) || 1) };
}

function cellColour({ counts, heat }) {
  // Mixing in proportion would wash out a rare verdict among many ordinary ones.
  const weights = counts.map((count, index) => (index ? 2 * count : count)), total = sum(weights);
  if (!total) return [250, 250, 251, 255];
  const channel = (at) =>
    sum(RAMP_CHANNELS.map(([cool, hot], index) => weights[index] * (cool[at] + heat * (hot[at] - cool[at])))) / total;
  return [channel(0), channel(1), channel(2), 255];
}

/** `count` things in at most `room` runs, as [first, last]. */
function shareOut(count, room) {
  const parts = Math.min(count, room);
  return Array.from({ length: parts }, (_, index) =>
    [Math.floor((index * count) / parts), Math.floor(((index + 1) * count) / parts) - 1]);
}

function bandsOf(workers) {
  const named = workers.length <= MOST_NAMED_ROWS ? workers.length : NAMED_ROWS_IN_A_CROWD, crowd = workers.slice(named);
  const bands = [{ top: 0, height: named * ROW_HEIGHT, rows: workers.slice(0, named).map((worker) => [worker]) }];
  if (!crowd.length) return bands;
  const rows = shareOut(crowd.length, CROWD_HEIGHT).map(([first, last]) => crowd.slice(first, last + 1));
  const height = rows.length * Math.min(5, Math.floor(CROWD_HEIGHT / rows.length));
  return [...bands, { top: bands[0].height + 6, height, rows, label: `${whole(crowd.length)} more` }];
}

function paintBand(map, { top, height, rows }, columns, x) {
  const image = new ImageData(columns.length, rows.length);
  rows.forEach((workers, down) => columns.forEach(([first, last], across) =>
    image.data.set(cellColour(gather(map, workers, first, last)), 4 * (down * columns.length + across))));
  const style = `left:${x.from}px;top:${top}px;width:${x.to - x.from}px;height:${height}px`;
  const canvas = html("canvas", { width: image.width, height: image.height, style });
  canvas.getContext("2d").putImageData(image, 0, 0);
  return canvas;
}

function describeCell(map, workers, column) {
  const title = workers.length > 1 ? `${workers[0].name} and ${workers.length - 1} more` : workers[0].name;
  const { counts } = gather(map, workers, column, column), when = spanText(map.ends, column, map.before);
  if (workers.length > 1 || spanLength(map.ends, column) > 1) {
    const tallies = PLANES.map((plane, index) => counts[index] && `${plane} ${whole(counts[index])}`).filter(Boolean);
    return [title, `${when}: ${tallies.join(", ") || "not asked"}`];
  }
  return [title, when, ...describeVerdict(map.exact[column], workers[0].row)];
}

/** `choose(column)` is called on a click. The result's `mark(column)` moves the pointer under the map. */
function drawMap(run, workers, width, choose) {
  const { map } = run, bands = bandsOf(workers), bottom = bands.at(-1).top + bands.at(-1).height;
  const labelLength = clamp(most(bands[0].rows.map(([worker]) => worker.name.length)), 10, width < 600 ? 10 : 24);
  // Every column is as wide as the first, though the last may hold fewer rounds.
  const rounds = { low: map.before + 0.5, high: map.before + map.ends[0] * map.ends.length + 0.5, integers: true };
  const x = axis(rounds, 7 * labelLength + 12, width, 70), columns = shareOut(map.ends.length, Math.floor(x.to - x.from));
  const columnWidth = (x.to - x.from) / map.ends.length;
  const columnAt = (pixel) => clamp(Math.floor((pixel - x.from) / columnWidth), 0, map.ends.length - 1);
  const label = (y, text, style) => svg("text", { x: x.from - 8, y, "text-anchor": "end", style }, text);
  const pointer = svg("path", { d: `M0,${bottom + 1} l5,7 h-10z` });
  const overlay = svg("svg", { width, height: bottom + 24, role: "img", "aria-label": "Verdicts by worker and round" },
    bands[0].rows.map(([worker], index) => [
      label(index * ROW_HEIGHT + 11, shortName(worker.name, labelLength), worker.persistent ? "fill:var(--alarm);font-weight:600" : null),
      svg("line", { x1: x.from, x2: x.to, y1: (index + 1) * ROW_HEIGHT - 0.5, y2: (index + 1) * ROW_HEIGHT - 0.5, stroke: "#fff" }),
    ]),
    bands[1] && label(bands[1].top + bands[1].height / 2, bands[1].label),
    x.ticks.map((tick) => svg("text", { x: Math.min(x.at(tick), width - 16), y: bottom + 21, "text-anchor": "middle" }, whole(tick))),
    pointer);
  const box = html("div", { class: "map", style: `height:${bottom + 24}px` }, bands.map((band) => paintBand(map, band, columns, x)), overlay);
  box.addEventListener("click", (event) => choose(columnAt(event.clientX - box.getBoundingClientRect().left)));
  box.mark = (column) => pointer.setAttribute("transform", `translate(${x.from + (column + 0.5) * columnWidth})`);
  return withTip(box, (across, down) => {
    const band = bands.find(({ top, height }) => down >= top && down < top + height);
    return band && describeCell(map, band.rows[Math.floor(((down - band.top) / band.height) * band.rows.length)], columnAt(across));
  });
}
