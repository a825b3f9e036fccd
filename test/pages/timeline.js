probe.run((seen) => {
  const canvas = document.querySelector("canvas");
  const drag = (from, to) => {
    probe.send("pointerdown", canvas, from);
    probe.send("pointermove", canvas, to);
    probe.send("pointerup", canvas, to);
  };
  // The milliseconds between two points of the chart, by their tooltips.
  const time = (x) => parseFloat(/at ([\d.]+) ms/.exec(probe.hover(canvas, x))[1]);
  const span = () => time(0.8) - time(0.3);

  seen.verdict = probe.text("#verdict");
  seen.at_first = probe.text("#instant, #place, #tensors");
  seen.tooltip = probe.hover(canvas, 0.2);
  const isBlue = ([red, , blue, alpha]) => alpha === 255 && blue > red + 50;
  const middle = () => {
    const copy = new OffscreenCanvas(1, 1).getContext("2d");
    copy.drawImage(canvas, -Math.round(canvas.width / 2), -Math.round(canvas.height * 0.6));
    return copy.getImageData(0, 0, 1, 1).data;
  };
  seen.painted = isBlue(middle());
  probe.send("click", document.getElementById("from-zero"));
  seen.painted_when_cropped = isBlue(middle());

  seen.spans = [span()];
  drag(0.4, 0.6);
  seen.spans.push(span());
  probe.send("wheel", canvas, 0.5, 0.5, { deltaY: -300 });
  seen.spans.push(span());
  probe.send("click", document.getElementById("zoom-out"));
  seen.spans.push(span());

  drag(0.2, 0.2);
  seen.after_click = probe.text("#instant, #place, #tensors");
  probe.send("click", document.getElementById("fold"));
  seen.unfolded = probe.text("#tensors");
});
