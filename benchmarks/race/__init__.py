"""The race to a given loss: `python -m benchmarks.race`. Needs root.

**Sparsewire** runs for real on each link with its defaults and the workload's recipe, and has no search. Its time T
includes the final `synchronize()`, and its validation loss is the target. Both depend on timing, so they are means of
several runs. Nobody pays for the starting broadcast.

**Peers** work in lockstep, so their loss after k steps does not depend on the link. It comes from a run between real
processes on an unshaped network, with the schedule annealed over exactly those k steps. Their time comes from two
steady step times: one with an exchange in every step, on the real link, and one with none. The fp16 hook is credited
with DDP's loss, and PowerSGD is not charged for its two dense first steps. Each peer climbs through its own settings
for each link, and skips those that could not be its best even if they needed a fifth fewer samples than DDP.

**A cell** is the peer's time over sparsewire's time to the same loss, so above 1 sparsewire is ahead. A setting trains
for at least 2T and at least sparsewire's steps. If it reaches the target, shorter runs find how soon. If it does not,
the same loss is the one that it did reach, and shorter runs of sparsewire on that link find how soon we get there.
Between two runs, loss is taken to be linear in one over the square root of time. That flatters sparsewire where a long
run overfits, so a peer's best two settings, if under 3, also run for 1, 1.5, 2, 2.5 and 3 times our steps until one
reaches the target.

**`--free`** puts DDP's loss, at the time of steps with no exchange, in sparsewire's place. That shows how much any
method of DDP's quality could win by.

**Cores.** Each worker has one torch thread, and all share this machine's cores. "One machine" is one such worker: it
is timed while as many others run beside it as in the race.

Every measurement is a JSON file in the results folder, and is made only if that file is missing.
"""
