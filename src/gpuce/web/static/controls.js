// Cancel, hold, retry and the rest, on one job or on many. `VERBS` has the states that each applies to.

// One job is acted on at once, unless the control has a `warning` or takes `options`.
const CONTROLS = {
  hold: { label: "Hold", done: "Held" },
  release: { label: "Release", done: "Released" },
  suspend: { label: "Suspend", done: "Suspended" },
  resume: { label: "Resume", done: "Resumed" },
  update: { label: "Change", done: "Changed", options: true },
  retry: { label: "Retry", done: "Retried" },
  revise: { label: "Change and retry", done: "Retried", options: true, verb: "retry" },
  cancel: { label: "Cancel", done: "Cancelled", warning: "A program that is running is stopped." },
  purge: { label: "Purge", done: "Purged", warning: "The record, the logs and the kept files are deleted for good." },
};
for (const [name, control] of Object.entries(CONTROLS)) {
  control.verb ??= name;
  control.scope = ["cancel", "purge"].includes(name) ? "cancel" : "modify";
}

const CHANGES = {
  gpus: "GPUs", gpu_model: "GPU model", gpu_mem: "GPU memory", cpus: "CPU cores", mem: "Main memory", time: "Time limit",
  name: "Name", priority: "Priority", retries: "Retries", max_running: "Jobs at once", queue: "Queue", image: "Container image",
};
const UNSET = "-";
const IDS_AT_ONCE = 10_000;

/** The controls that mean something in one of these states. */
const controlsFor = (states) =>
  Object.entries(CONTROLS).filter(([, { verb, scope }]) => may(scope) && VERBS[verb].some((state) => states.includes(state)));

function jobControls(job) {
  const buttons = controlsFor([job.state]).map(([name, control]) => {
    const work = () => (control.warning || control.options ? confirmControl(control, [`${job.id}`], job) : carryOut(control, [`${job.id}`]));
    return button(name, control.warning ? `${control.label} job` : control.label, work, control.warning && "danger");
  });
  return isOpenToMe(job) && el("div.actions.end", { role: "group", "aria-label": "Controls" }, buttons);
}

/** For all jobs that a listing's `filter` finds, on whatever page. `states` are those that they may be in. */
function listControls(caption, { isComing }, filter, states) {
  const buttons = controlsFor(states).map(([name, control]) => {
    const work = async () => {
      if (isComing) throw new Failure("These are still the rows from before. Wait until the new ones are listed.");
      // The answer is about these very jobs, and not about any that come to match meanwhile.
      const state = VERBS[control.verb].filter((one) => !filter.state || one === filter.state);
      const ids = await json(withQuery("ids", { ...filter, state }));
      if (ids.length) confirmControl(control, ids);
      else announce(`None of these jobs of ${filter.user === me.user ? "yours" : filter.user} is ${either(state)}.`);
    };
    return button(`${name}-all`, control.label, work, control.warning ? "small.danger" : "small");
  });
  const label = el("span.dim", {}, `${caption}:`);
  return buttons.length > 0 && el("div.actions.bulk", { role: "group", "aria-label": caption }, label, buttons);
}

/** A button that retries with the options of the daemon's advice, or else the command that does. */
function remedy(id, { options, command }, ids) {
  const words = Object.entries(options).map(([name, value]) => (value == null ? `no ${flagOf(name)}` : `${flagOf(name)} ${value}`));
  if (!words.length) return null;
  if (!may("modify")) return el("code", {}, command);
  return button(id, `Retry with ${words.join(", ")}`, () => carryOut(CONTROLS.retry, ids, options), "primary");
}

function countOf(ids) {
  const sizes = ids.map((range) => range.split("-")).map(([first, last = first]) => last - first + 1);
  return sizes.reduce((sum, size) => sum + size, 0);
}

const jobsNamed = (ids) => (countOf(ids) === 1 ? `job ${ids[0]}` : counted(countOf(ids), "job"));

/** `ids` are ranges. If no job could be acted on, it fails with the reasons. */
async function carryOut({ verb, done }, ids, options = {}) {
  const replies = [];
  try {
    for (let at = 0; at < ids.length; at += IDS_AT_ONCE) {
      replies.push(await post(`controls/${verb}`, { ids: ids.slice(at, at + IDS_AT_ONCE), options }));
    }
  } finally {
    refreshFeeds();
  }
  const [acted, problems, warnings] = ["changed", "problems", "warnings"].map((key) => replies.flatMap((reply) => reply[key]));
  if (!acted.length) throw new Failure([...problems, ...warnings].join("\n") || `There was nothing left to ${verb}.`);
  announce(`${done} ${jobsNamed(acted)}.`, warnings.map((warning) => `\n${warning}`));
  complain(problems.join("\n"));
}

/** `job` is given if the ids are of that one job, whose options are then filled in. */
function confirmControl(control, ids, job) {
  const { label, warning, options } = control, dialog = byId("dialog"), one = countOf(ids) === 1;
  const problem = el("p.problem", { role: "alert" });
  const yes = el(`button.${warning ? "danger" : "primary"}`, {}, `${label} ${one ? "the job" : jobsNamed(ids)}`);
  const no = el("button", { type: "button", autofocus: !options, onclick: () => dialog.close() },
    options ? "Close" : warning ? `Keep ${one ? "it" : "them"}` : "Not now");
  const onsubmit = (event) => {
    event.preventDefault();
    const work = async () => {
      await carryOut(control, ids, options ? changesIn(event.target, control) : {});
      dialog.close();
    };
    act(yes, work, (message) => {
      problem.textContent = message;
      yes.scrollIntoView({ block: "nearest" });
    });
  };
  dialog.replaceChildren(el("form", { onsubmit },
    el("h2", { id: "question" }, `${label} ${jobsNamed(ids)}${options ? "" : "?"}`),
    !one && el("p.dim", {}, `Ids: ${firstOf(ids, 12)}`),
    warning && el("p", {}, warning),
    options && changeFields(job),
    problem,
    el("div.actions", {}, no, yes),
  ));
  dialog.showModal();
}

function changeFields(job) {
  const started = job && !job.ended_at && job.started_at;
  const applies = (name) =>
    !(started && OPTIONS[name].change !== "always") &&
    !(OPTIONS[name].owners_only && !(may("create") && (job?.user ?? me.user) === me.user)) &&
    !(job && ((name === "queue" && job.target === "local") || (name === "max_running" && job.sweep == null)));
  const field = ([name, label]) =>
    el("label", { title: OPTIONS[name].help }, label,
      el("input", { name, value: job?.options[name], placeholder: job ? "not set" : "unchanged", autocapitalize: "off" }));
  return [
    el("p.dim", {},
      started && "It has started, so only these can change. ",
      job ? "Empty a field to take that option away." : `Fill in what is to change. A ${UNSET} takes an option away.`),
    el("div.fields", {}, Object.entries(CHANGES).filter(([name]) => applies(name)).map(field)),
    applies("env") && el("label", {}, "Variables to set",
      el("textarea", { name: "env", rows: 2, placeholder: "NAME=VALUE, one on each line", spellcheck: "false", autocapitalize: "off" })),
  ];
}

const linesOf = (text) => text.split("\n").map((line) => line.trim()).filter(Boolean);

/** Only the fields that were edited, so that the rest of each job stays as it is. */
function changesIn(form, { verb }) {
  const edited = [...form.elements].filter(({ name, value, defaultValue }) => name && value.trim() !== defaultValue.trim());
  if (!edited.length && verb === "update") throw new Failure("Nothing has been changed yet.");
  const valueOf = (name, text) => (name === "env" ? linesOf(text) : ["", UNSET].includes(text) ? null : text);
  return Object.fromEntries(edited.map(({ name, value }) => [name, valueOf(name, value.trim())]));
}
