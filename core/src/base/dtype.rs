use super::named_enum;

named_enum! {
    pub enum Dtype {
        F32 = "f32",
        F64 = "f64",
        F16 = "f16",
        Bf16 = "bf16",
        I8 = "i8",
        U8 = "u8",
        I32 = "i32",
        I64 = "i64",
        U64 = "u64",
        Bool = "bool",
        F8E4m3 = "f8e4m3",
    }
}

impl Dtype {
    #[inline]
    pub const fn size(self) -> usize {
        match self {
            Self::I8 | Self::U8 | Self::Bool | Self::F8E4m3 => 1,
            Self::F16 | Self::Bf16 => 2,
            Self::F32 | Self::I32 => 4,
            Self::F64 | Self::I64 | Self::U64 => 8,
        }
    }

    /// Not f8e4m3, which only stores numbers.
    pub fn is_half(self) -> bool {
        matches!(self, Self::F16 | Self::Bf16)
    }

    pub const fn is_float(self) -> bool {
        matches!(self, Self::F32 | Self::F64 | Self::F16 | Self::Bf16)
    }

    pub const fn is_integer(self) -> bool {
        matches!(self, Self::I8 | Self::U8 | Self::I32 | Self::I64 | Self::U64)
    }

    pub const fn is_number(self) -> bool {
        self.is_float() || self.is_integer()
    }

    /// Whether ops compare its values.
    pub const fn is_ordered(self) -> bool {
        !matches!(self, Self::F8E4m3)
    }

    /// The type in which kernels compute on elements of this one.
    pub const fn computed(self) -> Self {
        match self {
            Self::F16 | Self::Bf16 | Self::F8E4m3 => Self::F32,
            Self::I8 | Self::U8 | Self::Bool => Self::I32,
            _ => self,
        }
    }

    /// The least and greatest value of an integer type or of bool.
    pub const fn integer_range(self) -> Option<(i128, i128)> {
        Some(match self {
            Self::Bool => (0, 1),
            Self::I8 => (i8::MIN as i128, i8::MAX as i128),
            Self::U8 => (0, u8::MAX as i128),
            Self::I32 => (i32::MIN as i128, i32::MAX as i128),
            Self::I64 => (i64::MIN as i128, i64::MAX as i128),
            Self::U64 => (0, u64::MAX as i128),
            _ => return None,
        })
    }

    /// The bits of a float's significand, the implied one included.
    pub const fn precision(self) -> u32 {
        match self {
            Self::F64 => 53,
            Self::F32 => 24,
            Self::F16 => 11,
            Self::Bf16 => 8,
            _ => 0,
        }
    }
}
