.subckt filter a b
Rcoil a n {coil}
L1 n b {inductance}
C1 b 0 {capacitance}
.ends
