// A row for each worker: its verdicts, and its bytes by direction and kind.

const FIRST_ROWS = 15, MORE_ROWS = 200;
const byName = new Intl.Collator("en", { numeric: true }).compare;

/** Adds what the sections need to each of the run's workers, and orders them with the most suspect first. */
function rankWorkers(run) {
  const persistent = new Set(run.persistently_flagged), staged = new Set(run.byzantine ?? []);
  run.workers.forEach((worker, row) =>
    Object.assign(worker, { row, persistent: persistent.has(worker.name), staged: staged.has(worker.name) }));
  const suspicion = (worker) => (worker.flagged + worker.refused) / (worker.rounds + worker.refused || 1);
  run.bySuspicion = [...run.workers].sort((a, b) => b.persistent - a.persistent || suspicion(b) - suspicion(a) || b.reduced - a.reduced || byName(a.name, b.name));
}

function workerFinder(run, show) {
  const oninput = ({ target }) =>
    show(run.bySuspicion.filter(({ name }) => name.toLowerCase().includes(target.value.trim().toLowerCase())));
  return run.workers.length > FIRST_ROWS && html("input", { type: "search", placeholder: "Find workers", "aria-label": "Find workers", oninput });
}

const workerBytes = (worker) => sum(Object.values(worker.bytes));
const orDash = (format) => (value) => (value ? format(value) : "–");
const WORKER_COLUMNS = [
  { label: "rounds", value: (worker) => worker.rounds, format: whole },
  { label: "flagged", value: (worker) => worker.flagged, format: orDash(whole) },
  { label: "× noise, if flagged", value: (worker) => worker.deviation ?? 0, format: orDash((value) => number(value, 3)) },
  { label: "differed", value: (worker) => worker.differed, format: orDash(whole) },
  { label: "counted for less", value: (worker) => worker.reduced, format: orDash(whole) },
  { label: "refused", value: (worker) => worker.refused, format: orDash(whole) },
  { label: "missed", value: (worker) => worker.missed, format: orDash(whole) },
  ...KINDS.map(({ key, label }) => ({ label, value: (worker) => worker.bytes[key], format: orDash(byteSize) })),
  { label: "float32 FedAvg", value: (worker) => worker.dense, format: orDash(byteSize) },
  { label: "fewer by", value: (worker) => worker.dense / (workerBytes(worker) || 1), format: (value) => saving(value, 1) },
];

function workerRow(worker) {
  const reasons = [worker.flag_reason, worker.reduction_reason, worker.refusal_reason && `refused as ${worker.refusal_reason}`].filter(Boolean).join("; ");
  const who = [
    html("span", { class: worker.persistent ? "alarm" : null }, named(worker.name)),
    worker.staged && html("span", { class: "tag alarm" }, "staged attacker"),
    reasons && html("div", { class: "soft", title: reasons }, shortened(reasons, 600)),
  ];
  return [html("td", { class: "words" }, who), ...WORKER_COLUMNS.map(({ value, format }) => format(value(worker)))];
}

function workersSection(run) {
  const body = html("div");
  let workers = run.bySuspicion, limit = FIRST_ROWS, sorted = null, sign = 1;
  const after = (change) => (argument) => {
    change(argument);
    draw();
  };
  function draw() {
    const head = WORKER_COLUMNS.map((column) => {
      const onclick = after(() => ([sign, sorted] = [column === sorted ? -sign : 1, column]));
      const order = column === sorted ? (sign > 0 ? "descending" : "ascending") : null;
      return html("th", { "aria-sort": order }, html("button", { onclick }, column.label));
    });
    const ordered = sorted ? [...workers].sort((a, b) => sign * (sorted.value(b) - sorted.value(a))) : workers;
    const more = workers.length > limit && html("div", { class: "bar", style: "margin-top:10px" },
      html("button", { onclick: after(() => (limit += MORE_ROWS)) }, "Show more"), soft(`${whole(limit)} of ${whole(workers.length)}`));
    body.replaceChildren(table(["worker", ...head], ordered.slice(0, limit).map(workerRow)), more || "");
  }
  draw();
  return section("workers", "Workers", workerFinder(run, after((found) => (workers = found))), body);
}
