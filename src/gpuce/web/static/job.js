// One job: its figures, its chart, its logs and its files.

const LOG_KIB = 64;

async function jobView(id, me) {
  let job = await json(`jobs/${id}`);
  if (job.state === "waiting") job = await json(`jobs/${id}/why`);
  const mine = me.admin || job.user === me.user;
  const { usage } = job;
  const [logs, files] = mine ? await Promise.all([logPanels(job), filesPanel(job)]) : [];
  const mayCancel = mine && !job.ended_at && me.scopes.includes("compute.cancel");
  const charts = usage.devices.filter((device) => device.series?.length).map(chart);
  return [
    heading(
      el("h1", {}, `Job ${jobTitle(job)}`),
      badge(job.state),
      mayCancel && el("button.danger.end", { id: "cancel", "data-cancel": job.id }, "Cancel job"),
    ),
    el("div", {}, notes(present([
      job.stale && "Its batch system does not answer, so this may be out of date.",
      job.reason, job.details, job.warnings, usage.hints,
    ]))),
    terms("figures", {
      "Run time": runTime(job),
      "Mean load": percent(usage.mean_utilization),
      "Peak GPU memory": gibibytes(usage.peak_memory_bytes),
      Energy: energy(usage.energy_joules),
    }),
    el("div", {}, charts.length > 0 && panel("Load", null, el("div.charts", {}, charts))),
    el("div", {}, mine ? [logs, files] : notes(["Only its owner sees its command and its logs."])),
    panel("Details", null, terms("facts", {
      Command: job.command.length > 0 && el("code", {}, job.command.map(quoted).join(" ")),
      User: job.vo ? `${job.user} (${job.vo})` : job.user,
      Target: present([job.target, job.queue, job.native_id]).join(" · "),
      Node: job.node,
      GPUs: job.gpus.map((gpu) => `${gpu.index}: ${gpu.model}`).join("\n") || `${job.request.gpus} requested`,
      "Time limit": duration(job.request.time),
      Submitted: moment(job.submitted_at),
      Started: moment(job.started_at),
      Ended: moment(job.ended_at),
      "Exit code": job.exit_code?.toString(),
      Attempts: job.attempts > 1 && job.attempts,
    })),
  ];
}

const quoted = (word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", `'"'"'`)}'`);

/** A step for each point of the series, and a gap where nothing was measured. */
function chart({ index, series, series_seconds: step, mean_utilization: mean }) {
  let line = "", area = "";
  series.forEach((load, at) => {
    if (load == null) return;
    line += `${series[at - 1] == null ? "M" : "L"}${at} ${100 - load}h1`;
    area += `M${at} 100v${-load}h1V100z`;
  });
  const caption = `GPU ${index}, mean load ${percent(mean) ?? "unknown"}`;
  const frame = { viewBox: `0 0 ${series.length} 100`, preserveAspectRatio: "none", role: "img", "aria-label": caption };
  const axis = (kind, ...labels) => el(`div.${kind}`, {}, labels.map((label) => el("span", {}, label)));
  return el("figure", {}, el("figcaption", {}, caption), el("div.plot", {},
    axis("up", "100%", "0"),
    el("svg", frame, el("path.area", { d: area }), el("path.line", { d: line })),
    axis("along", "start", duration(series.length * step)),
  ));
}

/** Only the end of each log is fetched, so a flood of output costs the page nothing. */
function logPanels(job) {
  return Promise.all(Object.entries({ stdout: "Output", stderr: "Errors" }).map(async ([stream, title]) => {
    const response = await request(`jobs/${job.id}/logs/${stream}?offset=${-1024 * LOG_KIB}`).catch((failure) => failure);
    if (response instanceof Failure) return panel(title, response.message);
    const text = asOnTerminal(await response.text());
    if (!text) return stream === "stdout" && panel(title, job.ended_at ? "none" : "none yet");
    const cut = response.headers.get("Gpuce-Offset") > 0 && `the last ${LOG_KIB} KiB; gpuce logs ${job.id} has all`;
    return panel(title, cut, el("pre.log", { id: stream, tabindex: 0, role: "region", "aria-label": title }, text));
  }));
}

/** Without colour codes, and with only the last state of a progress bar. */
function asOnTerminal(text) {
  const lines = text.replace(/\x1b\[[0-9;?]*[A-Za-z]/g, "").split("\n");
  return lines.map((line) => line.split("\r").findLast(Boolean) ?? "").join("\n");
}

async function filesPanel(job) {
  // A job with no sandbox has no such list.
  const files = job.ended_at ? await json(`jobs/${job.id}/output`).catch(() => []) : [];
  const buttons = files.map(({ name }) => el("button", { "data-job": job.id, "data-download": name }, name));
  return files.length > 0 && panel("Files", null, el("div.actions", {}, buttons));
}

/** A plain link could not carry the token. */
async function download(job, name) {
  const response = await request(`jobs/${job}/output/${encodeURIComponent(name)}`);
  const href = URL.createObjectURL(await response.blob());
  el("a", { href, download: name }).click();
  URL.revokeObjectURL(href);
}
