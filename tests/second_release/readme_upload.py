import streamcopy as sc

source = sc.pinned_empty(3, "float32")
source[:] = [0, 1, 2]
device = sc.to_device(source, sc.Stream())  # Does not wait.
del source  # Safe: it is held until the copy has run.
print(sc.to_host(device))  # Prints [0. 1. 2.]
