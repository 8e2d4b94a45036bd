import { poll } from "./console.js";

// A chart is one stop for the Tab key, and its caption reads out the focused bar.
for (const chart of document.querySelectorAll(".chart")) {
  const bars = [...chart.querySelectorAll("svg a")];
  const reading = chart.querySelector("[data-reading]");
  const defaultText = reading.textContent;
  bars.forEach((bar, place) => {
    bar.tabIndex = bar === bars.at(-1) ? 0 : -1;
    bar.onpointerenter = bar.onfocus = () => (reading.textContent = bar.ariaLabel);
    bar.onpointerleave = bar.onblur = () => (reading.textContent = defaultText);
    bar.onkeydown = ({ key }) => bars[place + { ArrowLeft: -1, ArrowRight: 1 }[key]]?.focus();
  });
}

if (document.getElementById("first-call")) {
  const reloadOnceUsed = ({ html }) => {
    if (html?.includes("usage-filters")) location.reload();
  };
  poll(() => "/", reloadOnceUsed, 2000);
}
