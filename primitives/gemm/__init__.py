"""Matrix products. In call order: layer, inner_product or matmul; operation, checks, plan, record."""
