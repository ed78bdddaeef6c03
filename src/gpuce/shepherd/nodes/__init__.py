"""One attempt on several nodes, for `--each-node`.

The shepherd in the batch script runs the first node, and it alone deals with the attempt's files, its time limit and
its daemon. It has the scheduler start a shepherd on each other node, and talks to those over that command's input and
output (`wire`). So nothing listens on the network, and no node polls a file server or appends to another's log.
"""

# The zipapp's first argument on the other nodes.
OTHER_NODE = "node"
