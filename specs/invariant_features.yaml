# Shift-invariant features of a cyclic signal (Behnke 2003, section 4.3.4). Each layer splits every feature
# below it into its low frequencies and the local energy of its high ones, at half the resolution.
#
# The book keeps every second cell of the energy as it is, which aliases. Here the energy first passes through
# the low-pass filter too.
napc: 1
name: invariant_features
size: {height: 1, width: 16}
steps: 1
border: wrap

constants:
  smoothing: 1 # 0 gives the book's network

layers:
  - name: sensor
    features:
      - {name: signal, input: true}
      - name: energy
        transfer: sqrt
        projections:
          # The filters of table 4.2.
          sine: &sine
            from: signal
            channelwise: true
            offset: [0, -3]
            weights: [[0.9375/32, -0.4375/32, -22.3125/32, -2.1875/32, 32.8125/32, -1.3125/32, -7.4375/32, -0.0625/32]]
            transfer: square
          cosine: &cosine
            <<: *sine
            weights: [[-0.0625/32, -7.4375/32, -1.3125/32, 32.8125/32, -2.1875/32, -22.3125/32, -0.4375/32, 0.9375/32]]

  - name: first
    features:
      - name: low
        projections:
          smooth: &smooth {from: below.signal, channelwise: true, weights: "binomial(1, 8)"}
      - name: high
        projections: &shrink
          smooth: {<<: *smooth, from: below.energy, gain: smoothing}
          sample: {from: below.energy, channelwise: true, weights: [[1, 0]], gain: 1 - smoothing}
      - &energy
        name: energy
        count: 2
        transfer: sqrt
        projections:
          sine: {<<: *sine, from: [low, high]}
          cosine: {<<: *cosine, from: [low, high]}

  - name: second
    features:
      - &low {name: low, count: 2, projections: {smooth: {<<: *smooth, from: [below.low, below.high]}}}
      - {name: high, count: 2, projections: *shrink}
      - {<<: *energy, count: 4}

  - name: third
    features:
      - {<<: *low, count: 4}
      - {name: high, count: 4, projections: *shrink}

outputs:
  low: third.low
  high: third.high
