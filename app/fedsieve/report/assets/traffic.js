// What the run cost, in bytes and in time.

const KINDS = [
  { key: "payload_up", label: "updates up", colour: "#2563c9" },
  { key: "overhead_up", label: "overhead up", colour: "#a3c1ee" },
  { key: "payload_down", label: "steps down", colour: "#12936f" },
  { key: "model_down", label: "model down", colour: "#e07b00" },
  { key: "overhead_down", label: "overhead down", colour: "#9bd8c4" },
];
const PHASES = {
  collect: { label: "training and upload", colour: "#2563c9" },
  wait: { label: "waiting for workers", colour: "#b6bfcc" },
  screen: { label: "screening", colour: "#c62f35" },
  aggregate: { label: "aggregating", colour: "#e5a117" },
  evaluate: { label: "evaluating", colour: "#12936f" },
  commit: { label: "committing", colour: "#7a3fb0" },
};

/** Each row is a label, its parts as [amount, colour], and a text. All share one scale. */
function meters(rows) {
  const longest = most(rows.map(([, parts]) => sum(parts.map(([amount]) => amount))));
  const part = ([amount, colour]) => amount > 0 && html("span", { style: `width:${(100 * amount) / longest}%;background:${colour}` });
  return html("div", { class: "meters" }, rows.map(([label, parts, text]) =>
    [html("span", {}, label), html("div", { class: "meter" }, parts.map(part)), html("span", {}, text)]));
}

const shares = (layers, format) => {
  const totals = layers.map((layer) => sum(layer.values)), all = sum(totals) || 1;
  return meters(layers.map(({ label, colour }, index) =>
    [[swatch(colour), label], [[totals[index], colour]], `${format(totals[index])} · ${percent(totals[index] / all)}`]));
};

function bytesSection(run) {
  const { bytes, timeline } = run, layers = KINDS.map((kind) => ({ ...kind, values: timeline.bytes[kind.key] }));
  const direction = (way) => [
    [`float32 FedAvg, ${way}`, [[bytes.dense / 2, "#b6bfcc"]], byteSize(bytes.dense / 2)],
    [
      `this run, ${way}`,
      KINDS.filter(({ key }) => key.endsWith(way)).map(({ key, colour }) => [bytes[key], colour]),
      `${byteSize(bytes[way])} · ${saving(bytes.dense / 2, bytes[way])} fewer`,
    ],
  ];
  const where = run.counted === "socket" ? "Counted at the sockets, with TLS and gRPC's framing." : `Counted as ${run.counted} bytes.`;
  const downloads = bytes.model_down > 0 && ` Without model downloads, ${saving(bytes.dense, moved(bytes) - bytes.model_down)} fewer.`;
  return section("bytes", "Bytes", soft(where, downloads),
    meters([...direction("up"), ...direction("down")]),
    html("div", { class: "grid" }, stackedChart("Bytes a round", timeline.ends, layers, byteSize), titled("By kind", shares(layers, byteSize))));
}

/** Each of the timeline's rates is [round, ratio, cost, whether that cost was measured]. */
function compressionSection(run) {
  const { rates } = run.timeline, last = run.compression && `In the last round: ${run.compression}.`;
  if (!rates.length) return section("compression", "Compression", soft(last));
  const rounds = { low: 0, high: rates.at(-1)[0], format: whole, integers: true };
  const chart = (title, column, format) => {
    const points = rates.map((rate) => [rate[0], rate[column]]), values = points.map(([, value]) => value);
    const describe = (index) => `${format(values[index])} in round ${whole(points[index][0])}`;
    return lineChart(title, [{ colour: run.colour, points, describe }], rounds, { low: 0, high: most(values), format, pad: 0.05 });
  };
  return section("compression", "Compression", soft(last),
    html("div", { class: "grid" },
      chart("Ratio of the payloads", 1, (ratio) => `${number(ratio, 3)}×`),
      chart(`Rise in loss from a round's noise, ${rates.at(-1)[3] ? "measured" : "estimated"}`, 2, (cost) => `${number(100 * cost, 2)}%`)));
}

function timeSection(run) {
  const { seconds, ends } = run.timeline;
  const layers = Object.entries(PHASES).filter(([phase]) => seconds[phase]).map(([phase, look]) => ({ ...look, values: seconds[phase] }));
  return section("time", "Time", soft("As the coordinator saw it."),
    html("div", { class: "grid" }, stackedChart("Time a round", ends, layers, duration), titled("By phase", shares(layers, duration))));
}
