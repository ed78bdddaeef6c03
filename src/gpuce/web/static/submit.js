// The form for a new job.

// The input files, by name.
const attached = new Map();
// It names the upload and the submission. It lasts until the form changes, so trying again makes no second job.
let submissionKey = null;
// While files are on their way: the means to stop them, and the upload's id.
let sending = null;

function resetForm() {
  sending?.stop.abort();
  byId("submit").reset();
  const options = me?.targets.map((name) => new Option(name, name, name === me.default_target, name === me.default_target));
  byId("submit").elements.on.replaceChildren(...(options ?? []));
  attached.clear();
  attach([]);
}

/** One with the name of an earlier one takes its place. */
function attach(files) {
  for (const file of files) attached.set(file.name, file);
  // Otherwise choosing the same file again, after an edit, would go unnoticed.
  byId("inputs").value = "";
  submissionKey = null;
  const remove = (name) => () => {
    attached.delete(name);
    attach([]);
    byId("inputs").focus();
  };
  byId("attached").replaceChildren(...[...attached].map(([name, file]) =>
    el("li", {}, name, el("span.dim", {}, size(file.size)),
      el("button.small", { type: "button", "aria-label": `Remove ${name}`, onclick: remove(name) }, "Remove")),
  ));
}

function jobOfForm(key) {
  const { command, params, outputs, ...fields } = Object.fromEntries(new FormData(byId("submit")));
  if (!command.trim()) throw new Failure("The command is blank. Say what the job is to run.");
  const given = Object.entries(fields).map(([name, value]) => [name, value.trim()]).filter(([, value]) => value);
  const patterns = outputs.split(",").map((pattern) => pattern.trim()).filter(Boolean);
  return {
    command: ["sh", "-c", command],
    options: { ...Object.fromEntries(given), key },
    params: parametersIn(params),
    sandbox: { inputs: [...attached.keys()].map((name) => [name, name]), outputs: patterns.map((pattern) => [pattern, null]) },
  };
}

function parametersIn(text) {
  const parameters = new Map();
  for (const line of linesOf(text)) {
    const [, name, values] = line.match(/^([^=]*?)\s*=\s*(.*)$/) ?? [];
    if (!name) throw new Failure(`Write each parameter as NAME=VALUES, such as lr=0.1,0.01, and not as ${line}`);
    if (parameters.has(name)) throw new Failure(`The parameter ${name} is given twice. List all its values on one line.`);
    parameters.set(name, values);
  }
  return Object.fromEntries(parameters);
}

/** A browser will read a file only as it was when it was attached. */
async function checkUnchanged(files) {
  for (const file of files) {
    await (file.size ? file.slice(0, 1) : file).arrayBuffer().catch(() => {
      throw new Failure(`${file.name} has changed or gone since it was attached. Attach it again to send it as it is now.`);
    });
  }
}

async function submitJob() {
  const key = (submissionKey ??= crypto.getRandomValues(new BigUint64Array(2)).join("-"));
  const job = jobOfForm(key), files = [...attached.values()];
  const bytes = files.reduce((sum, file) => sum + file.size, 0);
  if (bytes > me.max_sandbox) throw new Failure(`The input files have ${size(bytes)}, and this site takes ${size(me.max_sandbox)} at most.`);
  await checkUnchanged(files);
  try {
    if (files.length) {
      await checkJob(job, files, `${key}-check`);
      await sendFiles(files, bytes, key);
    }
    showProgress("Submitting…");
    const accepted = await post("jobs", { ...job, upload: key }).catch(async (failure) => {
      // With no answer, the job may yet take them.
      if (failure.status) await discardUpload(key);
      throw failure;
    });
    submissionKey = null;
    showAccepted(accepted);
  } finally {
    byId("progress").hidden = true;
  }
}

/** A dry run, which needs only the files' names, so that a mistake in the form costs no upload. */
async function checkJob(job, files, upload) {
  showProgress("Checking the job…");
  await uploading(upload, async (signal) => {
    for (const file of files) await put(uploadPath(upload, file), "", signal);
    await post("jobs?dry_run=true", { ...job, upload });
    signal.throwIfAborted();
  });
  await discardUpload(upload);
}

function sendFiles(files, bytes, upload) {
  return uploading(upload, async (signal) => {
    let before = 0;
    for (const file of files) {
      const show = (sent) => showProgress(`Sending ${file.name}: ${size(before + sent)} of ${size(bytes)}`, (before + sent) / (bytes || 1));
      show(0);
      await put(uploadPath(upload, file), file, signal, show).catch(async (failure) => {
        await checkUnchanged([file]);
        // A refusal that comes while the browser is still sending may look like a broken connection.
        throw failure.status ? failure : new Failure(`Sending ${file.name} was broken off. The service is down, or has no room for it.`);
      });
      before += file.size;
    }
  });
}

/** If `send` fails or is stopped, nothing of the upload is left. */
async function uploading(upload, send) {
  const stop = new AbortController();
  sending = { stop, upload };
  byId("stop").hidden = false;
  try {
    await send(stop.signal);
  } catch (failure) {
    await discardUpload(upload);
    throw stop.signal.aborted ? new Failure("The upload was stopped, and nothing was submitted.") : failure;
  } finally {
    sending = null;
    byId("stop").hidden = true;
  }
}

const uploadPath = (upload, file) => `uploads/${upload}/${encodeURIComponent(file.name)}?executable=true`;

/** If it fails, the service removes the files after a day. */
const discardUpload = (upload) =>
  json(`uploads/${upload}`, { method: "DELETE", keepalive: true, signal: AbortSignal.timeout(PATIENCE_MS) }).catch(() => {});

function showProgress(text, fraction) {
  const meter = byId("progress").querySelector("progress");
  byId("progress").hidden = false;
  byId("step").textContent = text;
  if (fraction == null) meter.removeAttribute("value");
  else meter.value = fraction;
}

function showAccepted({ id, count, sweep, warnings }) {
  const address = `#/${sweep ? "sweeps" : "jobs"}/${id}`;
  const what = sweep ? `sweep ${id}, of ${counted(count, "job")}` : `job ${id}`;
  if (may("read") && here().path === "/submit") {
    history.pushState(null, "", address);
    arrive();
  }
  announce(
    "Submitted ", may("read") ? el("a", { href: address }, what) : what, ".",
    // A job's own page has them.
    (sweep || !may("read")) && warnings.map((warning) => `\n${warning}`),
  );
}
