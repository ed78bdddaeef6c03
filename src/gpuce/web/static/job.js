// One job: why it waits or failed, its figures, its result, its logs and its files.

const EXPLAIN_EVERY_MS = 15_000;

function jobView(id) {
  const found = feed(`jobs/${id}`), job = found.value;
  if (!job) return [heading(el("h1", {}, `Job ${id}`)), pending(found)];
  const { usage } = job, hasFailed = ["failed", "lost"].includes(job.state);
  const why = (hasFailed || job.state === "waiting") && explanation(job);
  const charts = usage.devices.filter((device) => device.series?.length).map(chart);
  return [
    heading(
      el("h1", {}, `Job ${jobTitle(job)}`),
      jobBadge(job),
      job.sweep != null && el("a", { id: "its-sweep", href: `#/sweeps/${job.sweep}` }, `in sweep ${job.sweep}`),
      jobControls(job),
    ),
    !hasFailed && detailedNote(job.reason, why?.details),
    el("div", { id: "notes" }, notes(
      job.stale && `The target ${job.target} does not answer, so this may be out of date.`,
      job.warnings,
      usage.hints,
      !isOpenToMe(job) && "Only its owner sees its command and its logs, and can act on it.",
    )),
    hasFailed && isOpenToMe(job) && failurePanel(job, why),
    terms("figures", {
      "Run time": runTime(job),
      "Mean load": percent(usage.mean_utilization),
      "Peak GPU memory": size(usage.peak_memory_bytes),
      Energy: energy(usage.energy_joules),
    }),
    el("div.pair", { id: "values" }, valuesPanel("params", "Parameters", job.params), valuesPanel("result", "Result", job.result)),
    charts.length > 0 && panel("load", "Load", el("div.charts", {}, charts)),
    isOpenToMe(job) && [Object.keys(STREAMS).map((stream) => logPanel(job, stream)), filesPanel(job)],
    job.attempt_history.length > 1 && attemptsPanel(job),
    detailsPanel(job),
  ];
}

/** It takes a fresh look at the cards or the scheduler, which the rest of the page does not wait for. */
function explanation({ id, state, attempts, ended_at: ended, reason_code: code, request }) {
  const version = JSON.stringify([attempts, code, request]);
  const { value } = feed(`jobs/${id}/why`, { slow: true, every: ended ? Infinity : EXPLAIN_EVERY_MS, version: `${state} ${version}` });
  return value?.state === state && value.attempts === attempts ? value : null;
}

function failurePanel(job, why) {
  return panel("failure", [job.state === "lost" ? "Why it was lost" : "Why it failed", el("span.dim", {}, job.reason)],
    lastLines("tail", job.log_tail) ?? (job.log_tail === "" && el("p.dim", {}, "It wrote nothing.")),
    detailedNote(why?.advice?.text, why?.details),
    why?.advice && el("div.actions", {}, remedy("remedy", why.advice, [`${job.id}`])),
  );
}

function valuesPanel(id, title, values) {
  const texts = [...flattened(values)].map(([key, value]) => [key, resultText(value) || '""']);
  return texts.length > 0 && panel(id, title, terms("facts", Object.fromEntries(texts)));
}

function filesPanel(job) {
  if (!job.sandbox || !job.ended_at) return null;
  const path = `jobs/${job.id}/output`;
  const { value: files = [], failure } = feed(path, { slow: true, every: Infinity, version: job.ended_at });
  const buttons = files.map(({ name, size: bytes }, place) =>
    button(`file-${place}`, [name, " ", el("span.dim", {}, size(bytes))], () => download(`${path}/${encodeURIComponent(name)}`, name)),
  );
  return (files.length > 0 || failure?.status > 0) && panel("files", "Files", notes(failure?.message), el("div.actions", {}, buttons));
}

function attemptsPanel(job) {
  const columns = [
    { title: "Attempt", cell: ({ number }) => number },
    { title: "State", cell: ({ state }) => state && badge(state) },
    { title: "Started", cell: ({ started_at: start }) => moment(start) },
    { title: "Time", kind: "number", cell: runTime },
    { title: "Note", kind: "long dim", cell: ({ reason }) => reason },
  ];
  return panel("attempts", "Attempts", table(columns, job.attempt_history));
}

function detailsPanel(job) {
  const flags = Object.entries(job.options).flatMap(([name, values]) =>
    [values].flat().map((value) => (value === true ? flagOf(name) : `${flagOf(name)} ${quoted(`${value}`)}`)),
  );
  const saveJobFile = async () => save(new Blob([(await json(`jobfile?id=${job.id}`)).text]), `job-${job.id}.toml`);
  return panel("details", ["Details", isOpenToMe(job) && button("job-file", "Job file", saveJobFile, "small.end")], terms("facts", {
    Command: job.command.length > 0 && el("code", {}, job.command.map(quoted).join(" ")),
    Options: flags.length > 0 && el("code.flags", {}, flags.map((flag) => [el("span", {}, flag), " "])),
    User: job.vo ? `${job.user} (${job.vo})` : job.user,
    Target: present([job.target, job.queue, job.native_id]).join(" · "),
    Node: job.node,
    GPUs: job.gpus.map((gpu) => `${gpu.index}: ${gpu.model}`).join("\n") || `${gpusAsked(job.request)} requested`,
    "Time limit": duration(job.request.time),
    Submitted: moment(job.submitted_at),
    Started: moment(job.started_at),
    Ended: moment(job.ended_at),
    "Exit code": job.exit_code?.toString(),
    Commit: job.git && job.git.commit.slice(0, 12) + (job.git.dirty ? ", with changes" : ""),
  }));
}

function quoted(word) {
  if (/^[\w@%+=:,./-]+$/.test(word)) return word;
  return word.includes("'") && !/["$`\\!]/.test(word) ? `"${word}"` : `'${word.replaceAll("'", `'"'"'`)}'`;
}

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
