# A node is a Python value together with the call that made it. So it can be made again: at another precision, or
# after it was saved and read by another process.

is_node <- function(x) inherits(x, "kernfold_node")

nodes_in <- function(value) {
  if (is_node(value)) list(value) else if (is.list(value)) unlist(lapply(value, nodes_in), use.names = FALSE)
}

current_stamp <- function() paste(session$id, setting("precision"))

new_node <- function(name, ..., keywords = list()) {
  node <- list2env(c(list(name = name), split_call(list(...), keywords)), parent = emptyenv())
  node$inputs <- nodes_in(list(node$args, node$keywords))
  refresh(node$inputs)
  build(node)
  structure(node, class = "kernfold_node")
}

# Adds `handle` and, for a lazy value, `shape` and `kind`.
build <- function(node) {
  made <- call_python(node[["name"]], node[["args"]], node[["keywords"]])
  list2env(c(made, stamp = current_stamp()), node)
}

refresh <- function(nodes) {
  stamp <- current_stamp()
  for (node in nodes_under(nodes, function(node) node[["stamp"]] != stamp)) build(node)
}

# Each wanted node once, from left to right and after its inputs. A loop, since a formula may be deeper than R's stack.
nodes_under <- function(roots, is_wanted = function(node) TRUE) {
  pending <- rev(Filter(is_wanted, roots))
  found <- list()
  is_listed <- new.env()
  while (length(pending)) {
    node <- pending[[length(pending)]]
    key <- rlang::obj_address(node)
    if (is.null(is_listed[[key]])) {
      is_listed[[key]] <- FALSE
      pending <- c(pending, rev(Filter(is_wanted, node[["inputs"]])))
      next
    }
    if (!is_listed[[key]]) found[[length(found) + 1]] <- node
    is_listed[[key]] <- TRUE
    pending[[length(pending)]] <- NULL
  }
  found
}

# The node of a copy of `data`, an array from plain_array().
held <- function(data) new_node("held", data)

# As held(), but one R object gives one array, and so one variable to differentiate in.
held_once <- function(data, source) {
  key <- paste(rlang::obj_address(source), shown_dim(dim(data)))
  # The node keeps the object alive, so that no other takes its address.
  list2env(list(key = key, source = source), new_node("held_once", data, key))
}
