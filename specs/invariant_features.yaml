# Shift-invariant features of a cyclic signal (Behnke 2003, section 4.3.4). Each layer splits every feature
# below it into its low frequencies and the local energy of its high ones, at half the resolution.
napc: 1
name: invariant_features
size: {height: 1, width: 16}
steps: 1
border: wrap

layers:
  - name: sensor
    features:
      - {name: signal, input: true}

  - name: first
    features:
      # The filters of table 4.2, at offsets -3 to 4.
      - name: low
        projections:
          smooth: &smooth {from: below.signal, channelwise: true, weights: "binomial(1, 8)"}
      - name: high
        transfer: sqrt
        projections:
          sine: &sine
            from: below.signal
            channelwise: true
            weights: [[0.9375/32, -0.4375/32, -22.3125/32, -2.1875/32, 32.8125/32, -1.3125/32, -7.4375/32, -0.0625/32]]
            transfer: square
          cosine: &cosine
            from: below.signal
            channelwise: true
            weights: [[-0.0625/32, -7.4375/32, -1.3125/32, 32.8125/32, -2.1875/32, -22.3125/32, -0.4375/32, 0.9375/32]]
            transfer: square

  - name: deeper
    repeat: 2
    features:
      - name: low
        count: 2 ** (level + 1)
        projections:
          smooth: {<<: *smooth, from: [below.low, below.high]}
      - name: high
        count: 2 ** (level + 1)
        transfer: sqrt
        projections:
          sine: {<<: *sine, from: [below.low, below.high]}
          cosine: {<<: *cosine, from: [below.low, below.high]}

outputs:
  low: deeper1.low
  high: deeper1.high
