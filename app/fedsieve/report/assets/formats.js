// Numbers in words, and the colours that mean the same in every chart.

const RUN_COLOURS = ["#2563c9", "#e07b00", "#12936f", "#b03aa5", "#c62f35", "#3aa6d6", "#7a5c2e", "#7f9a12", "#5d6877", "#111"];
const OUTCOMES = [
  { label: "kept", colour: "#3f7fd6" },
  { label: "differs", colour: "#12936f" },
  { label: "clipped", colour: "#e5a117" },
  { label: "flagged", colour: "#c62f35" },
];
const REFUSED = { label: "refused", colour: "#7a3fb0" };
const MISSING = { label: "missing", colour: "#4a5361" };

const sum = (values) => values.reduce((total, value) => total + value, 0);
const least = (values) => values.reduce((a, b) => Math.min(a, b), Infinity);
const most = (values) => values.reduce((a, b) => Math.max(a, b), -Infinity);
const clamp = (value, low, high) => Math.min(high, Math.max(low, value));
const quantile = (values, share) => Float64Array.from(values).sort()[Math.floor(share * (values.length - 1))];

const whole = (value) => Math.round(value).toLocaleString("en");
const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
const shortened = (text, limit) => (text.length > limit ? `${text.slice(0, limit - 1)}…` : text);
// Names tend to differ at their ends.
const shortName = (name, limit) => (name.length > limit ? `${name.slice(0, limit / 2 - 1)}…${name.slice(-limit / 2)}` : name);
const percent = (share) => `${+(100 * share).toFixed(1)}%`;

function number(value, digits = 4) {
  const size = Math.abs(value);
  if (size >= 1e6 || (size && size < 1e-3)) return (+value.toPrecision(3)).toExponential().replace("e+", "e");
  return size >= 1000 ? whole(value) : String(+value.toPrecision(digits));
}

function byteSize(count) {
  const power = clamp(Math.floor(Math.log10(Math.abs(count) || 1) / 3), 0, 5);
  return `${number(count / 1000 ** power, 3)} ${["B", "kB", "MB", "GB", "TB", "PB"][power]}`;
}

function duration(seconds) {
  if (seconds >= 7200) return `${number(seconds / 3600, 3)} h`;
  if (seconds >= 600) return `${number(seconds / 60, 3)} min`;
  return seconds >= 1 || !seconds ? `${number(seconds, 3)} s` : `${number(seconds * 1000, 3)} ms`;
}

const metricFormat = (name) => (name === "accuracy" ? percent : (value) => number(value));
const moved = (bytes) => bytes.up + bytes.down;
const saving = (dense, actual) => (dense && actual > 0 ? `${number(dense / actual, 3)}×` : "–");

/** Spans of rounds are given by their last rounds. */
const spanStart = (ends, index) => (index ? ends[index - 1] : 0) + 1;
const spanLength = (ends, index) => ends[index] - spanStart(ends, index) + 1;
const spanOf = (ends, round) => ends.findIndex((end) => end >= Math.min(round, ends.at(-1)));

function spanText(ends, index, before = 0) {
  const [first, last] = [spanStart(ends, index), ends[index]].map((round) => whole(before + round));
  return first === last ? `Round ${last}` : `Rounds ${first}–${last}`;
}
