# A gated layer, joined by `combine`, under a plain one.
napc: 1
size: {height: 35, width: 35}
steps: 8
layers:
  - name: fine
    features:
      - {name: image, input: true}
      - name: state
        count: 3
        combine: (1 - gate) * old + gate * new
        projections:
          gate: {from: [image, state], window: 3, bias: learn, transfer: sigmoid}
          new: {from: [image, state], window: 5, bias: learn, transfer: tanh}
          old: {from: state, weights: 1, channelwise: true}
      - name: result
        transfer: sigmoid
        projections:
          lateral: {from: state, window: 3}
          backward: {from: above.state, window: 3}
  - name: coarse
    features:
      - name: state
        count: 5
        transfer: softplus
        projections:
          forward: {from: below.state, window: 4}
          lateral: {from: state, window: [1, 7]}
outputs:
  result: fine.result
