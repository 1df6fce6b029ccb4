"""From a user's files to a `Dataset`.

`load` is the way in. `formats` chooses a reader: `cifar`, `idx`, `arrays`, `pixel_csv`, `parquet`, or
`photo_sets`, which weighs `folders` against `label_tables`. `shaping` brings what it reads to the
network's shape, a block at a time, so that no data set has to fit in memory, and `cache` keeps the result.
"""
