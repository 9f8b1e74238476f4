napc: 1
name: stored
size: {height: 6, width: 8}
steps: 3
layers:
  - name: fine
    features:
      - {name: image, input: true}
      - name: state
        transfer: sigmoid
        bias: learn
        projections:
          input: {from: image, window: 3}
          backward: {from: above.state}
  - name: coarse
    features:
      - {name: state, count: 2, transfer: tanh, projections: {forward: {from: below.state}}}
outputs: {state: fine.state}
train: {batch: 4, schedule: constant, warmup: 1, validation: 0}
