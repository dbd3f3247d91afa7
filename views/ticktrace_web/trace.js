// Fetches the trace, and posts it to Perfetto once that answers. The bytes stay in the browser.
"use strict";

const frame = document.querySelector("iframe");
const perfetto = new URL(frame.src).origin;
const line = document.getElementById("status");

const answered = new Promise((resolve) => {
  const pings = setInterval(() => frame.contentWindow.postMessage("PING", perfetto), 100);
  addEventListener("message", (event) => {
    if (event.source === frame.contentWindow && event.data === "PONG") {
      clearInterval(pings);
      resolve();
    }
  });
});

async function show() {
  const response = await fetch(frame.dataset.trace);
  if (!response.ok) throw new Error(await response.text());
  const notes = JSON.parse(response.headers.get("Ticktrace-Notes")).join(". ");
  const buffer = await response.arrayBuffer();
  const href = URL.createObjectURL(new Blob([buffer]));
  Object.assign(document.getElementById("download"), { href, download: "trace.pftrace", hidden: false });
  line.textContent = `Waiting for ${perfetto}; if it is out of reach, download the trace. ${notes}`;
  await answered;
  const title = document.querySelector("h1").textContent;
  frame.contentWindow.postMessage({ perfetto: { buffer, title } }, perfetto, [buffer]);
  line.textContent = notes;
}

show().catch((error) => {
  line.textContent = error.message;
  frame.hidden = true;
});
