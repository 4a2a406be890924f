"""The comparison: a ladder of locks, each the usual repair of the one before, put under faults.

`rungs` lists the locks and `conditions` the faults. `cell` runs one sale for one pair of them, with
`buyers` as its processes and `stores` as its Redis servers, and counts the orders.
"""
