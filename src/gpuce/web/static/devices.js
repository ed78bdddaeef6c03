// The cards, with who holds each and what is wrong with it.

const CARDS_AT_FIRST = 16;
const HOLDERS_NAMED = 100;
const HOT_CELSIUS = 85;

function devicesSection(query) {
  const target = query.on ?? me.default_target, path = withQuery("devices", { on: target });
  const cards = feed(path, { slow: true, load: (signal) => loadDevices(path, signal) });
  const { devices = [], holders } = cards.value ?? {};
  const counts = {};
  for (const { state } of devices) counts[state] = (counts[state] ?? 0) + 1;
  const severalNodes = new Set(devices.map((device) => device.node)).size > 1;
  const shown = query.cards === "all" ? devices : mostTelling(devices);
  const targets = Object.fromEntries(me.targets.map((name) => [name, name]));
  return el("section", { id: "devices" },
    heading(
      el("h1", {}, "GPUs"),
      button("to-queue", "To the queue ↓", () => byId("rows").scrollIntoView(), "small.end.phone"),
      el("span.dim", {}, tally(counts)),
      devices.length > CARDS_AT_FIRST && choices("Cards", "cards", query.cards ?? "", { "": "A few", all: "All" }),
      me.targets.length > 1 && el("div.end", {}, choices("Target", "on", target, targets)),
    ),
    devicesNote(cards, target),
    shown.length > 0 && el("ul.devices", {}, shown.map((device) => deviceCard(device, holders, severalNodes))),
  );
}

async function loadDevices(path, signal) {
  const devices = await json(path, { signal });
  const id = [...new Set([...mostTelling(devices), ...devices].flatMap((device) => device.jobs))].slice(0, HOLDERS_NAMED);
  const { jobs } = id.length ? await json(withQuery("jobs", { id, strict: "false" }), { signal }) : { jobs: [] };
  return { devices, holders: new Map(jobs.map((job) => [job.id, job])) };
}

/** A cluster's thousands of cards would bury the queue. */
function mostTelling(devices) {
  const rank = (device) => (device.jobs.length ? 0 : device.state === "unhealthy" ? 1 : 2);
  const chosen = new Set(devices.toSorted((one, other) => rank(one) - rank(other)).slice(0, CARDS_AT_FIRST));
  return devices.filter((device) => chosen.has(device));
}

function devicesNote(cards, target) {
  if (cards.failure?.status) return notes(cards.failure.message);
  if (cards.silent && !silentFeeds().length) return notes(`The cards have not answered since ${moment(cards.answeredAt)}.`);
  if (!cards.value) return el("p.dim.placeholder", {}, "Reading the cards…");
  return cards.value.devices.length === 0 && notes(`The target ${target} has no devices.`);
}

function deviceCard(device, holders, withNode) {
  const { utilization, temperature, memory_used_bytes: used, memory_bytes: total } = device;
  const name = `${withNode ? device.node : device.kind.toUpperCase()} ${device.index ?? ""}`;
  const jobs = device.jobs.map((id) => holders.get(id) ?? { id, name: "" });
  const holder = (job) =>
    el("p", {}, job.user && [el("b", {}, job.user), " · "], el("a", { href: `#/jobs/${job.id}` }, `job ${jobTitle(job)}`));
  const gauge = (label, fraction, text) => el("div.gauge", {}, el("span", {}, label), el("span", {}, text), bar(fraction));
  return el(`li.device.${device.state}`, {},
    heading(el("b", {}, name), el("span.end", {}, badge(device.state))),
    el("p.dim.model", {},
      el("span", {}, device.model),
      temperature != null && el(temperature >= HOT_CELSIUS ? "b.hot" : "span", {}, `${fixed(temperature, 0)} °C`)),
    el("div.holder", {}, jobs.map(holder), el("p.dim.cause", {}, causeOf(device, jobs[0]))),
    utilization != null && gauge("Load", utilization, percent(utilization)),
    used != null && total > 0 && gauge("Memory", used / total, `${decimal(used / 2 ** 30)} / ${size(total)}`),
  );
}

/** Its reason, as `gpuce gpus` gives it, but for the holder, who has a line of their own. */
function causeOf({ reason }, job) {
  const openings = job ? [`held by job ${job.id} (${job.name})`, `held by job ${job.id} of ${job.user}`] : [];
  const opening = openings.find((words) => reason?.startsWith(words));
  return opening ? reason.slice(opening.length).replace(/^; /, "") : reason;
}
