// Paths are relative, so that the page works behind a proxy's prefix.
const POLL_MS = 1000;
const HISTORY = 60;

const element = (id) => document.getElementById(id);
// Set where the server has several models.
const { model } = element("try").dataset;
const histories = { speed: [], running: [], waiting: [], cache: [] };

function show(id, value, text, ceiling) {
  const history = histories[id];
  history.push(value);
  history.splice(0, history.length - HISTORY - 1);
  const top = ceiling ?? Math.max(1, ...history);
  const x = (index) => 120 - (120 / HISTORY) * (history.length - 1 - index);
  const points = history.map((past, index) => `L${x(index)},${31 - (30 * past) / top}`);
  element(id).textContent = text;
  element(`${id}-history`).setAttribute("d", `M-9,40 L-9,31 L${x(0)},31 ${points.join(" ")} h9 V40`);
}

function status(text, isGood) {
  Object.assign(element("verdict"), { textContent: text, className: isGood ? "good" : "bad" });
}

async function poll(before) {
  let now = null;
  try {
    const get = (path) => fetch(path, { signal: AbortSignal.timeout(5 * POLL_MS) });
    const [health, metrics] = await Promise.all([get("health"), get("metrics")]);
    const samples = new Map((await metrics.text()).split("\n").map((line) => line.split(" ")));
    const metric = (name) => Number(samples.get(model ? `${name}{model="${model}"}` : name) ?? 0);
    now = { time: performance.now(), tokens: metric("plimsoll_decoded_tokens") };
    const tokens = before ? Math.max(0, now.tokens - before.tokens) : 0;
    const speed = tokens && (1000 * tokens) / (now.time - before.time);
    const cache = metric("plimsoll_cache_pages_used") / (metric("plimsoll_cache_pages") || 1);
    show("speed", speed, Math.round(speed).toLocaleString("en"));
    show("running", metric("tgi_batch_current_size"), metric("tgi_batch_current_size"));
    show("waiting", metric("tgi_queue_size"), metric("tgi_queue_size"));
    show("cache", cache, `${Math.ceil(100 * cache)}%`, 1);
    const isUp = health.ok && (!model || metric("plimsoll_model_up") > 0);
    status(isUp ? "Serving" : "Not ready", isUp);
  } catch {
    status("Unreachable", false);
  }
  setTimeout(poll, POLL_MS, now);
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    yield* lines.filter((line) => line.startsWith("data:")).map((line) => JSON.parse(line.slice(5)));
  }
}

async function generate(signal) {
  // The second shows that this is the server's own page, even through a proxy that renames it.
  const headers = { "Content-Type": "application/json", "X-Plimsoll-Page": "ui" };
  if (element("key")) headers.Authorization = `Bearer ${element("key").value}`;
  const parameters = { max_new_tokens: Number(element("tokens").value) };
  const body = JSON.stringify({ model, inputs: element("prompt").value, parameters });
  const began = performance.now();
  const response = await fetch("generate_stream", { method: "POST", headers, body, signal });
  if (!response.ok) throw new Error((await response.json()).error);
  let count = 0;
  for await (const { error, token, generated_text: whole } of events(response)) {
    if (error) throw new Error(error);
    if (!token.special) element("answer").append(token.text);
    if (typeof whole === "string") element("answer").textContent = whole;
    const seconds = ((performance.now() - began) / 1000).toFixed(2);
    element("timing").textContent = `${++count} tokens in ${seconds} s`;
  }
}

let running = null;

element("try").addEventListener("submit", async (event) => {
  event.preventDefault();
  if (running) return running.abort();
  running = new AbortController();
  Object.assign(element("answer"), { textContent: "", className: "" });
  element("timing").textContent = "";
  element("send").textContent = "Stop";
  try {
    await generate(running.signal);
  } catch (error) {
    if (!running.signal.aborted) {
      Object.assign(element("answer"), { textContent: error.message, className: "bad" });
    }
  }
  running = null;
  element("send").textContent = "Generate";
});

element("prompt").addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) element("try").requestSubmit();
});

poll(null);
