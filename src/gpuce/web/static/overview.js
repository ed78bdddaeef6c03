// The cards with their holders, and the queue.

const STATE_ORDER = ["running", "suspended", "waiting", "held"];

async function overview(query, me) {
  const target = query.on ?? me.default_target;
  // A target that does not answer must not hide the queue.
  const asking = json(`devices?${new URLSearchParams({ on: target })}`).catch((failure) => failure);
  const [devices, { jobs, others }] = await Promise.all([asking, json("queue")]);
  const listed = Array.isArray(devices) ? devices : [];
  const severalNodes = new Set(listed.map((device) => device.node)).size > 1;
  const targets = Object.fromEntries(me.targets.map((name) => [name, name]));
  return [
    heading(
      el("h1", {}, "GPUs"),
      el("span.dim", {}, tally(listed)),
      me.targets.length > 1 && el("div.end", {}, choices("/", query, "on", target, targets)),
    ),
    listed.length
      ? el("ul.devices", {}, listed.map((device) => deviceCard(device, jobs, severalNodes)))
      : notes([devices.message ?? `The target ${target} has no devices.`]),
    queuePanel(jobs, others),
  ];
}

const jobTitle = (job) => `${job.id} ${job.name}`.trim();

function deviceCard(device, jobs, withNode) {
  const name = `${withNode ? device.node : device.kind.toUpperCase()} ${device.index ?? ""}`;
  const holders = jobs.filter((job) => device.jobs.includes(job.id)).map((job) =>
    el("p", {}, el("b", {}, job.user), " · ", el("a", { href: `#/jobs/${job.id}` }, `job ${jobTitle(job)}`)),
  );
  const { utilization, memory_used_bytes: used, memory_bytes: total } = device;
  const gauge = (label, fraction, text) => el("div.gauge", {}, el("span", {}, label), bar(fraction), el("span", {}, text));
  return el(`li.device.${device.state}`, {},
    heading(el("b", {}, name), el("span.end", {}, badge(device.state))),
    el("p.dim", {}, device.model),
    el("div.holder", {}, holders.length ? holders : el("p.dim", {}, device.reason)),
    utilization != null && gauge("Load", utilization, percent(utilization)),
    used != null && total > 0 && gauge("Memory", used / total, `${decimal(used / 2 ** 30, 0)} / ${gibibytes(total)}`),
  );
}

function queuePanel(jobs, others) {
  const rank = (job) => (job.ended_at ? STATE_ORDER.length : STATE_ORDER.indexOf(job.state));
  const sorted = jobs.toSorted((one, other) => rank(one) - rank(other) || (one.id - other.id) * (one.ended_at ? -1 : 1));
  const columns = [
    ["Job", "", (job) => el("a", { id: `job-${job.id}`, href: `#/jobs/${job.id}` }, jobTitle(job))],
    ["State", "", (job) => badge(job.state)],
    ["User", "", (job) => job.user],
    ["GPUs", "number", (job) => job.request.gpus],
    ["Time", "number", runTime],
    ["Reason", "long dim", (job) => job.reason],
  ];
  return panel("Queue", tally(sorted, others),
    jobs.length > 0 ? table(columns, sorted) : el("p", {}, "No recent jobs. ", el("a", { href: "#/submit" }, "Submit one.")),
    Object.keys(others).length > 0 && el("p.dim", {}, `Not listed: ${tally([], others)}.`),
  );
}
