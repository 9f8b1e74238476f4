# One row of cells under three update modes (Behnke 2003, section 4.3.3, equation 4.10):
#     a[i] <- clip(a[i] + (a[i - 1] + a[i + 1]) / 2 - 1/2, 0, 1)
# The book gives no length for the row.
napc: 1
name: update_modes
size: {height: 1, width: 41}
steps: 16

layers:
  - name: row
    features:
      - {name: stimulus, input: true}
      - name: buffered
        update: parallel
        initial: {from: stimulus}
        transfer: p_sat
        projections:
          lateral: {from: buffered, weights: &neighbours [[0.5, 1, 0.5]], bias: -0.5}
      - name: scan
        update: scan
        initial: {from: stimulus}
        transfer: p_sat
        projections:
          lateral: {from: scan, weights: *neighbours, bias: -0.5}
      - name: activity
        update: activity
        initial: {from: stimulus}
        transfer: p_sat
        projections:
          lateral: {from: activity, weights: *neighbours, bias: -0.5}

outputs:
  buffered: row.buffered
  scan: row.scan
  activity: row.activity
