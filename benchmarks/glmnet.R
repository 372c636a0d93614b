# Usage: Rscript glmnet.R DIRECTORY N_GENES FAMILY PANEL_SIZE ALPHA... benchmarks/glmnet.py writes and reads the files.
suppressMessages(library(glmnet))
arguments <- commandArgs(trailingOnly = TRUE)
setwd(arguments[1])
n_genes <- as.integer(arguments[2])
family <- arguments[3]
panel_size <- as.integer(arguments[4])

read_matrix <- function(path) matrix(readBin(path, "double", file.size(path) / 8), ncol = n_genes, byrow = TRUE)
x <- read_matrix("x")
new_x <- read_matrix("new_x")
y <- scan("y", quiet = TRUE)
folds <- scan("folds", quiet = TRUE)
if (family == "cox") y <- matrix(y, ncol = 2, byrow = TRUE, dimnames = list(NULL, c("time", "status")))
if (family %in% c("binomial", "multinomial")) y <- factor(y)

save_prediction <- function(model, lambda, path) {
  writeBin(as.vector(predict(model, new_x, s = lambda, type = "response")), path)
}
# The best penalty among those that use no more than panel_size genes, over all classes.
panel_lambda <- function(model) {
  weights <- model$glmnet.fit$beta
  if (is.list(weights)) weights <- Reduce(`+`, lapply(weights, abs))
  allowed <- which(Matrix::colSums(weights != 0)[seq_along(model$lambda)] <= panel_size)
  model$lambda[allowed[which.min(model$cvm[allowed])]]
}

for (alpha in arguments[-(1:4)]) {
  time <- system.time(
    net <- suppressWarnings(cv.glmnet(x, y, family = family, foldid = folds, alpha = as.numeric(alpha)))
  )
  save_prediction(net, net$lambda.min, paste("alpha", alpha))
  save_prediction(net, panel_lambda(net), paste("panel", alpha))
  cat(time[["user.self"]] + time[["sys.self"]], min(net$cvm), "\n")
}
