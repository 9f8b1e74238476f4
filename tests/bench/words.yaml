# Windows, functions and features of every kind, each with a part in the result.
napc: 1
size: {height: 7, width: 9}
steps: 3
border: reflect
layers:
  - name: fine
    features:
      - {name: image, input: true, count: 2}
      - {name: dice, random: uniform}
      - {name: noise, random: normal, count: 4}
      - {name: firing, combine: dice > 0.5, projections: {dice: dice}}
      - name: wide
        count: 4
        initial: {from: noise}
        transfer: silu
        projections:
          far: {from: image, window: 3, dilation: [2, 3], border: wrap}
          near: {from: wide, window: 3, dilation: [2, 3], border: zero}
          halves: {from: [image, "wide[0:2]"], window: 3, groups: 2}
          noise: noise
          all: dice
          up: {from: coarse.code, weights: bilinear}
          phases: {from: coarse.code, groups: 2, window: 2}
      - name: edges
        count: 4
        transfer: gelu
        projections:
          slope: {from: wide, channelwise: true, weights: sobel(30), dilation: 2}
          peak: {from: wide, channelwise: true, pool: max, window: [2, 3], dilation: 2, border: edge}
          mix: {from: wide, window: 3}
          again: {from: edges, weights: same(fine.edges.mix)}
          back: {from: edges, weights: transpose(fine.edges.mix)}
      - name: grouped
        count: 4
        normalize: {groups: 2}
        parameters: {scale: {learn: 0.8}, shift: learn, slope: {learn: 0.25}}
        transfer: leaky_relu(scale * x + shift, slope)
        projections: {edges: {from: edges}, summary: {from: whole.summary}}
      - name: cellwise
        count: 6
        normalize: {groups: 2, over: channels, epsilon: 0.1}
        transfer: elu(x, 0.7) + leaky_relu(x, 0.2) + clip(x, -0.3, 0.4) + erf(x) * sin(x) + cos(x)
        projections: {grouped: {from: grouped}}
      - name: quotient # infinite outside the mask
        count: 2
        where: firing
        combine: top / firing
        projections: {top: {from: cellwise}, firing: firing}
      - name: branch # infinite where it is not taken
        count: 2
        combine: (sum / firing if firing > 0 else tanh(sum)) + quotient
        projections: {sum: {from: cellwise}, firing: firing, quotient: quotient}
  - name: coarse
    features:
      - {name: code, count: 4, transfer: elu, projections: {down: {from: fine.wide, window: 3, dilation: 2, groups: 2}}}
  - name: whole
    scale: global
    features:
      - name: summary
        count: 4
        projections:
          peak: {from: coarse.code, channelwise: true, pool: max}
          halves: {from: coarse.code, weights: mean, channelwise: false, groups: 2}
outputs: {result: fine.branch}
