probe.run((seen) => {
  seen.text = probe.text("main");
  seen.tooltip = probe.hover(document.getElementById("loss"));
});
