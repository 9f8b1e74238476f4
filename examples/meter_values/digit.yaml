# Reads one digit, given what the block classifier made of the other (Behnke 2003, section 7.5.2).
napc: 1
size: {height: 1, width: 1}
steps: 1

layers:
  - name: flat
    scale: global
    features:
      - {name: image, input: true, count: 8 * 15}
      - {name: context, input: true, count: 10}
      - {name: units, count: 32, transfer: sigmoid, bias: learn, projections: {all: {from: image}}}
      - {name: digits, count: 10, transfer: sigmoid, bias: {learn: -2}, projections: {all: {from: [units, context]}}}

outputs:
  digits: flat.digits
