# Reference fits for benchmarks/associations.py. It needs limma, lmerTest and survival.
# Arguments: a directory with samples.tsv and values.tsv, a method, a formula, and the name of a coefficient.
arguments <- commandArgs(trailingOnly = TRUE)
samples <- read.delim(file.path(arguments[1], "samples.tsv"), stringsAsFactors = TRUE)
values <- as.matrix(read.delim(file.path(arguments[1], "values.tsv")))
formula <- as.formula(arguments[3])
coefficient <- arguments[4]

fit_feature <- function(feature) {
  samples$value <- feature
  if (arguments[2] == "lmer") {
    table <- coef(summary(suppressMessages(lmerTest::lmer(formula, samples))))
    return(table[coefficient, c("Estimate", "Pr(>|t|)")])
  }
  samples$value <- (feature - mean(feature, na.rm = TRUE)) / sd(feature, na.rm = TRUE)
  coef(summary(coxph(formula, samples, ties = "breslow")))[coefficient, c("coef", "Pr(>|z|)")]
}

library(survival)
if (arguments[2] == "limma") {
  fit <- limma::eBayes(limma::lmFit(t(values), model.matrix(formula, samples)))
  result <- cbind(fit$coefficients[, coefficient], fit$p.value[, coefficient])
} else {
  result <- t(apply(values, 2, fit_feature))
}
write.table(result, file.path(arguments[1], "result.tsv"), sep = "\t", row.names = FALSE, col.names = c("effect", "p"))
