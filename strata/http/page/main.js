// The conversation and the form that adds to it.

import { chat } from "./api.js";
import { $, button } from "./dom.js";
import { BLIND, assistantView, onEnter, picture, userView } from "./message.js";
import { server, watch } from "./monitor.js";

const STORE = "strata.v1"; // in sessionStorage: it survives a reload, and ends with the tab
const PICTURE_PIXELS = 1568; // on the longer side

const saved = JSON.parse(sessionStorage.getItem(STORE)) ?? { messages: [], key: "", system: "" };
const messages = saved.messages;
let pictures = []; // of the message that is being written
let running = null; // the AbortController of the reply in progress

function save() {
  try {
    sessionStorage.setItem(STORE, JSON.stringify({ messages, key: $("key").value, system: $("system").value }));
  } catch {
    $("notice").textContent = "The browser has no room for this chat, so a reload would lose its latest messages.";
  }
}

function forServer({ role, content, pictures = [], reasoning }) {
  const images = pictures.map((url) => ({ type: "image_url", image_url: { url } }));
  const parts = images.length ? [...images, { type: "text", text: content }] : content;
  return { role, content: parts, reasoning_content: reasoning || undefined };
}

function summarise({ predicted_n, predicted_per_second, prompt_n, cache_n }, finish) {
  const figures = `${predicted_n} tokens, ${predicted_per_second.toFixed(1)}/s · ${cache_n} of ${cache_n + prompt_n} prompt tokens cached`;
  return finish === "length" ? `Cut off at the length limit · ${figures}` : figures;
}

/** Shows the message at `index`. A reply gives the function that updates it. */
function show(index) {
  const message = messages[index];
  const resend = (content) => ask(index, { ...message, content });
  const [node, update] =
    message.role === "user" ? [userView(message, resend)] : assistantView(message, () => ask(index - 1, messages[index - 1]));
  $("messages").append(node);
  return update;
}

function truncate(length) {
  messages.length = length;
  for (const node of [...$("messages").children].slice(length)) node.remove();
}

function setRunning(controller) {
  running = controller;
  $("send").hidden = $("messages").classList.toggle("busy", !!running);
  $("stop").hidden = !running;
}

/** Puts `question` at `index`, in place of all that was there and after, and streams its reply. */
async function ask(index, question) {
  if (running) return;
  truncate(index);
  messages.push(question);
  const system = $("system").value.trim() ? [{ role: "system", content: $("system").value }] : [];
  const history = [...system, ...messages].map(forServer);
  const reply = { role: "assistant", content: "", reasoning: "" };
  messages.push(reply);
  show(index);
  const [update, node, scroller] = [show(index + 1), $("messages").lastChild, $("scroller")];
  let frame = 0;
  const draw = () => {
    const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 80;
    frame = 0;
    update();
    if (atEnd) scroller.scrollTop = scroller.scrollHeight;
  };
  node.ariaBusy = true;
  scroller.scrollTop = scroller.scrollHeight;
  setRunning(new AbortController());
  try {
    for await (const { choices: [choice], timings } of chat(history, running.signal)) {
      reply.content += choice?.delta.content ?? "";
      reply.reasoning += choice?.delta.reasoning_content ?? "";
      if (choice?.finish_reason) reply.summary = summarise(timings, choice.finish_reason);
      frame ||= requestAnimationFrame(draw);
    }
  } catch (error) {
    Object.assign(reply, running.signal.aborted ? { summary: "Stopped" } : { error: error.message });
  }
  node.ariaBusy = false;
  setRunning(null);
  draw();
  save();
}

function setPictures(urls) {
  pictures = urls;
  const removable = (url, index) =>
    Object.assign(button(picture(url), () => setPictures(pictures.toSpliced(index, 1))), { ariaLabel: "Remove picture" });
  $("pictures").replaceChildren(...pictures.map(removable));
  $("notice").textContent = pictures.length && !server.vision ? BLIND : "";
}

/** Every turn sends all pictures again, so they are made small first. */
async function attach(files) {
  for (const file of files) {
    try {
      const bitmap = await createImageBitmap(file);
      const scale = Math.min(1, PICTURE_PIXELS / Math.max(bitmap.width, bitmap.height));
      const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.ceil(side * scale));
      const context = Object.assign(document.createElement("canvas"), { width, height }).getContext("2d");
      context.fillStyle = "white"; // JPEG has no transparency
      context.fillRect(0, 0, width, height);
      context.drawImage(bitmap, 0, 0, width, height);
      setPictures([...pictures, context.canvas.toDataURL("image/jpeg", 0.9)]);
    } catch {
      $("notice").textContent = `${file.name} is not a picture that this browser can read.`;
    }
  }
}

$("composer").onsubmit = (event) => {
  event.preventDefault();
  const content = $("input").value;
  if (running || !(content.trim() || pictures.length)) return;
  ask(messages.length, { role: "user", content, pictures, summary: pictures.length && !server.vision ? BLIND : "" });
  $("input").value = "";
  setPictures([]);
};
onEnter($("input"), () => $("composer").requestSubmit());
$("input").onpaste = ({ clipboardData }) => void (clipboardData.types.includes("text/plain") || attach([...clipboardData.files]));
for (const type of ["dragover", "drop"]) {
  addEventListener(type, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault(); // or the browser would leave the chat to show the file
    if (type === "drop") attach([...event.dataTransfer.files]);
  });
}
$("attach").onclick = () => $("files").click();
$("files").onchange = () => attach([...$("files").files]).then(() => ($("files").value = ""));
$("stop").onclick = () => running?.abort();
$("new").onclick = () => {
  running?.abort();
  truncate(0);
  $("input").focus();
};
$("toggle").onclick = () => ($("toggle").ariaExpanded = $("toggle").ariaExpanded !== "true");
addEventListener("pagehide", save);

$("key").value = saved.key;
$("system").value = saved.system;
messages.forEach((_, index) => show(index));
$("scroller").scrollTop = $("scroller").scrollHeight;
watch();
