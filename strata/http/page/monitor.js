// The side panel: /metrics, once a second while the page is visible.

import { call } from "./api.js";
import { $, element } from "./dom.js";

export const server = { vision: false };

const speeds = Array(60).fill(0);
const whole = (value) => Math.round(value).toLocaleString("en");
const percent = (share) => `${Math.round(100 * share)}%`;
const gib = (bytes) => `${(bytes / 2 ** 30).toFixed(2)} GiB`;

async function readMetrics() {
  const text = await (await call("metrics")).text();
  const samples = [...text.matchAll(/^(?:llamacpp:|strata_)(\w+) (\S+)$/gm)].map(([, name, value]) => [name, +value]);
  return { ...Object.fromEntries(samples), time: performance.now() / 1000 };
}

/** A label, a value and, for a bar, a share. */
function gauges(now, props) {
  const reuse = now.prompt_tokens_cached_total / (now.prompt_tokens_cached_total + now.prompt_tokens_total) || 0;
  const accepted = now.spec_decode_num_accepted_tokens_total / now.spec_decode_num_draft_tokens_total;
  const hits = now.expert_hit_ratio;
  const ram = now.process_resident_memory_bytes + (now.runner_process_resident_memory_bytes ?? 0);
  return [
    ["Prompts, on average", `${whole(now.prompt_tokens_seconds)} tokens/s`],
    ["Replies, on average", `${now.predicted_tokens_seconds.toFixed(1)} tokens/s`],
    ["Running", `${now.requests_processing} of ${props.total_slots}`, now.requests_processing / props.total_slots],
    ["Queued", whole(now.requests_deferred)],
    ["Cache reuse", percent(reuse), reuse],
    hits === undefined ? ["Expert hit rate", "all in one place"] : ["Expert hit rate", percent(hits), hits],
    !isNaN(accepted) && ["Drafts accepted", percent(accepted), accepted],
    ["KV pages in use", `${whole(now.kv_pages_used)} of ${whole(now.kv_pages)}`, now.kv_pages_used / now.kv_pages],
    now.vram_bytes > 0 && ["VRAM", gib(now.vram_bytes)],
    ["RAM", gib(ram)],
  ].filter(Boolean);
}

function gauge([label, value, share]) {
  const bar = element("dd", { className: "bar", hidden: share === undefined });
  bar.style.setProperty("--share", percent(share ?? 0));
  return element("div", {}, [element("dt", {}, [label]), element("dd", {}, [value]), bar]);
}

function plot(speed) {
  speeds.push(speed);
  speeds.shift();
  const top = Math.max(1, ...speeds);
  const points = speeds.map((value, x) => `${x},${20 - (19 * value) / top}`).join(" ");
  $("chart").querySelector("polyline").setAttribute("points", points);
  $("chart").querySelector("polygon").setAttribute("points", `0,20 ${points} 59,20`);
  $("speed").value = speed.toFixed(1);
}

function setStatus(text, className) {
  if ($("status").textContent !== text) Object.assign($("status"), { textContent: text, title: text, className });
}

export async function watch() {
  for (let props, before; ; await new Promise((wake) => setTimeout(wake, 1000))) {
    if (document.hidden) continue;
    try {
      props ??= await (await call("props")).json();
      server.vision = props.modalities.vision;
      const now = await readMetrics();
      plot(before ? Math.max(0, now.tokens_predicted_total - before.tokens_predicted_total) / (now.time - before.time) : 0);
      $("gauges").replaceChildren(...gauges(now, props).map(gauge));
      setStatus(`${props.model_alias} · ${whole(props.default_generation_settings.n_ctx)} tokens of context`, "");
      before = now;
    } catch (error) {
      props = before = undefined; // it may come back with another model
      $("speed").value = "–";
      $("gauges").replaceChildren();
      setStatus(error.message, "error");
    }
  }
}
