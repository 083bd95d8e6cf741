// What every page does once it has loaded.
import { drawCharts } from "./charts.js";
import { followStore } from "./live.js";

const TIME = new Intl.DateTimeFormat(undefined, {
  month: "short",
  day: "numeric",
  hour: "2-digit",
  minute: "2-digit",
  hourCycle: "h23",
});

function localiseTimes(root) {
  for (const time of root.querySelectorAll("time")) {
    const date = new Date(time.dateTime);
    if (Number.isNaN(date.getTime())) continue;
    time.textContent = TIME.format(date);
    time.title = date.toLocaleString();
  }
}

addEventListener("change", ({ target }) => {
  if (target.form?.id === "filters" && target.matches("select, [type=checkbox]")) {
    target.form.requestSubmit();
  }
});

// Addresses get shared, so leave out the filters that are not set.
addEventListener("formdata", ({ formData }) => {
  for (const [name, value] of [...formData]) if (value === "") formData.delete(name);
});

localiseTimes(document);
drawCharts();
followStore({ prepare: localiseTimes, updated: drawCharts });
