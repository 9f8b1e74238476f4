# Three levels of eleven channels on a narrow strip, read out by a global layer.
napc: 1
size: {height: 19, width: 75}
steps: 5
border: edge
layers:
  - name: camera
    features:
      - {name: state, input: true, count: 3}
  - name: level
    scale: 1
    repeat: 3
    features:
      - name: state
        count: 11
        transfer: x * sigmoid(x)
        bias: learn
        projections:
          forward: {from: below.state, window: 3}
          lateral: {from: state, window: 3}
          backward: {from: above.state}
  - name: top
    scale: global
    features:
      - name: state
        count: 5
        transfer: tanh
        projections:
          forward: {from: below.state}
outputs:
  code: top.state
  map: level0.state[0]
