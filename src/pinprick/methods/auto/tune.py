class T:
    rate=.3; mem=.1; noise=.03; bonus=.3; bonus_end=.4; anchor=.6; learn=.5; lrate=.3; tau=.06; shrink=.3; grow=.25; cool_end=.1; k0=2.
    sweep=20; short=40; explore=.55; rounds_from=150; swaps=.1; bias=1.; infl=0.; rinfl=1.; most_rounds=9; power=.7
    radius=2; own=.3; touch=.5; cl=.5; flip=.15; sharp=2.; rnoise=0.; final_heat=0.
