"""Secure aggregation: Bonawitz et al. 2017, Figure 4, with its signatures and consistency round.

| Exchange | The server sends | A site answers with |
|---|---|---|
| train | The model | Two fresh public keys, signed, and its loss |
| share | Everyone's keys and weights | Shares of its two secrets, encrypted for each peer |
| mask | The shares from its peers | Its weighted update, under masks |
| confirm | Whose updates arrived | Its signature on that list |
| unmask | Everyone's signatures | One share for each peer, of the kind that the list calls for |
"""
