# Reads a small colour patch through two layers of odd size into seven classes.
napc: 1
size: {height: 21, width: 27}
steps: 7
layers:
  - name: fine
    features:
      - {name: image, input: true, count: 3}
      - name: state
        count: 5
        transfer: softplus
        bias: learn
        projections:
          input: {from: image, window: 5}
          lateral: {from: state, window: 3}
          backward: {from: above.state}
  - name: coarse
    scale: 3
    features:
      - name: state
        count: 11
        combine: drive * gate
        projections:
          drive: {from: below.state, window: 3, bias: learn, transfer: tanh}
          gate: {from: state, window: 3, bias: learn, transfer: sigmoid}
  - name: top
    scale: global
    features:
      - name: classes
        count: 7
        transfer: sigmoid
        bias: learn
        projections:
          forward: {from: below.state}
          lateral: {from: classes}
outputs:
  classes: top.classes
