//! GGML's types of tensors.

use crate::DType;
use crate::formats::encoding::Encoding;

pub(super) enum Type {
    Plain(DType),
    Blocks(Encoding),
}

const fn blocks(name: &'static str, block_elements: u64, block_bytes: u64) -> Type {
    Type::Blocks(Encoding { name, block_elements, block_bytes })
}

/// The gaps are types that GGML has withdrawn.
static TYPES: &[(u32, Type)] = &[
    (0, Type::Plain(DType::F32)),
    (1, Type::Plain(DType::F16)),
    (2, blocks("Q4_0", 32, 18)),
    (3, blocks("Q4_1", 32, 20)),
    (6, blocks("Q5_0", 32, 22)),
    (7, blocks("Q5_1", 32, 24)),
    (8, blocks("Q8_0", 32, 34)),
    // As gguf-py writes it. GGML's own has 36 bytes, and serves only within its kernels.
    (9, blocks("Q8_1", 32, 40)),
    (10, blocks("Q2_K", 256, 84)),
    (11, blocks("Q3_K", 256, 110)),
    (12, blocks("Q4_K", 256, 144)),
    (13, blocks("Q5_K", 256, 176)),
    (14, blocks("Q6_K", 256, 210)),
    (15, blocks("Q8_K", 256, 292)),
    (16, blocks("IQ2_XXS", 256, 66)),
    (17, blocks("IQ2_XS", 256, 74)),
    (18, blocks("IQ3_XXS", 256, 98)),
    (19, blocks("IQ1_S", 256, 50)),
    (20, blocks("IQ4_NL", 32, 18)),
    (21, blocks("IQ3_S", 256, 110)),
    (22, blocks("IQ2_S", 256, 82)),
    (23, blocks("IQ4_XS", 256, 136)),
    (24, Type::Plain(DType::I8)),
    (25, Type::Plain(DType::I16)),
    (26, Type::Plain(DType::I32)),
    (27, Type::Plain(DType::I64)),
    (28, Type::Plain(DType::F64)),
    (29, blocks("IQ1_M", 256, 56)),
    (30, Type::Plain(DType::BF16)),
    (34, blocks("TQ1_0", 256, 54)),
    (35, blocks("TQ2_0", 256, 66)),
    (39, blocks("MXFP4", 32, 17)),
    (40, blocks("NVFP4", 64, 36)),
    (41, blocks("Q1_0", 128, 18)),
];

pub(super) fn by_number(number: u32) -> Option<&'static Type> {
    TYPES.iter().find(|(own, _)| *own == number).map(|(_, found)| found)
}
