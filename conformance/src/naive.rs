//! Arrays and casts by their definitions, element by element, to check selections against.

use tensorferry_core::DType;

/// Each element is its bits.
#[derive(Clone)]
pub(crate) struct Array {
    pub dtype: DType,
    pub dims: Vec<u64>,
    pub elements: Vec<u128>,
}

impl Array {
    pub fn random(dtype: DType, dims: &[u64], random: &mut fastrand::Rng) -> Self {
        let elements = (0..dims.iter().product()).map(|_| random.u128(..) >> (128 - dtype.bits()));
        Self { dtype, dims: dims.to_vec(), elements: elements.collect() }
    }

    /// With the NaNs that a cast gives, so that a cast there and back equals none.
    pub fn quiet(self) -> Self {
        let is_narrow = [DType::F32, DType::F16, DType::BF16].contains(&self.dtype);
        if is_narrow { self.cast(DType::F64).cast(self.dtype) } else { self }
    }

    pub fn bytes(&self) -> Vec<u8> {
        let bits = self.dtype.bits() as usize;
        if bits >= 8 {
            return self
                .elements
                .iter()
                .flat_map(|it| it.to_le_bytes().into_iter().take(bits / 8))
                .collect();
        }
        let mut bytes = vec![0; (self.elements.len() * bits).div_ceil(8)];
        for bit in 0..self.elements.len() * bits {
            bytes[bit / 8] |= ((self.elements[bit / bits] >> (bit % bits) & 1) as u8) << (bit % 8);
        }
        bytes
    }

    fn from_fn(dtype: DType, dims: Vec<u64>, element: impl Fn(&mut [u64]) -> u128) -> Self {
        let mut index = dims.clone();
        let at = |mut position: u64| {
            for (index, dim) in index.iter_mut().zip(&dims).rev() {
                *index = position % dim;
                position /= dim;
            }
            element(&mut index)
        };
        Self { elements: (0..dims.iter().product()).map(at).collect(), dtype, dims }
    }

    fn at(&self, index: impl Fn(usize) -> u64) -> u128 {
        let axes = self.dims.iter().enumerate();
        self.elements[axes.fold(0, |position, (axis, dim)| position * dim + index(axis)) as usize]
    }

    pub fn take(&self, axis: usize, indices: &[u64]) -> Self {
        let mut dims = self.dims.clone();
        dims[axis] = indices.len() as u64;
        Self::from_fn(self.dtype, dims, |index| {
            index[axis] = indices[index[axis] as usize];
            self.at(|axis| index[axis])
        })
    }

    pub fn permute(&self, axes: &[usize]) -> Self {
        let mut places = axes.to_vec();
        axes.iter().enumerate().for_each(|(place, &axis)| places[axis] = place);
        let dims = axes.iter().map(|&axis| self.dims[axis]).collect();
        Self::from_fn(self.dtype, dims, |index| self.at(|axis| index[places[axis]]))
    }

    pub fn concat(&self, axis: usize, other: &Self) -> Self {
        let mut dims = self.dims.clone();
        dims[axis] += other.dims[axis];
        Self::from_fn(self.dtype, dims, |index| {
            let is_first = index[axis] < self.dims[axis];
            index[axis] -= if is_first { 0 } else { self.dims[axis] };
            if is_first { self } else { other }.at(|axis| index[axis])
        })
    }

    pub fn cast(&self, dtype: DType) -> Self {
        let (from, to) = (Float::of(self.dtype), Float::of(dtype));
        let cast = |&bits: &u128| match self.dtype == dtype {
            true => bits,
            false => to.nearest(from.value(bits as u64)).into(),
        };
        Self { dtype, dims: self.dims.clone(), elements: self.elements.iter().map(cast).collect() }
    }
}

pub(crate) const WIDE_FLOATS: [DType; 4] = [DType::F64, DType::F32, DType::F16, DType::BF16];
pub(crate) const BYTE_FLOATS: [DType; 5] =
    [DType::F8E4M3, DType::F8E5M2, DType::F8E4M3Fnuz, DType::F8E5M2Fnuz, DType::F8E8M0];

pub(crate) struct Float {
    dtype: DType,
    mantissa_bits: u64,
    bias: i64,
}

impl Float {
    pub fn of(dtype: DType) -> Self {
        let (mantissa_bits, bias) = match dtype {
            DType::F64 => (52, 1023),
            DType::F32 => (23, 127),
            DType::F16 => (10, 15),
            DType::BF16 => (7, 127),
            DType::F8E4M3 => (3, 7),
            DType::F8E4M3Fnuz => (3, 8),
            DType::F8E5M2 => (2, 15),
            DType::F8E5M2Fnuz => (2, 16),
            _ => (0, 127),
        };
        Self { dtype, mantissa_bits, bias }
    }

    fn sign(&self) -> u64 {
        1 << (self.dtype.bits() - 1)
    }

    pub fn infinity(&self) -> u64 {
        self.sign() - (1 << self.mantissa_bits)
    }

    /// The number that these bits would be if no pattern were special.
    pub fn magnitude(&self, bits: u64) -> f64 {
        let exponent = (bits >> self.mantissa_bits) as i64;
        let mantissa =
            bits % (1 << self.mantissa_bits) + (u64::from(exponent > 0) << self.mantissa_bits);
        mantissa as f64 * power_of_two(exponent.max(1) - self.bias - self.mantissa_bits as i64)
    }

    fn value(&self, bits: u64) -> f64 {
        let rest = bits % self.sign();
        let magnitude = match self.dtype {
            DType::F64 => return f64::from_bits(bits),
            DType::F8E8M0 if bits == 0xff => return f64::NAN.abs(),
            DType::F8E8M0 => return power_of_two(bits as i64 - self.bias),
            DType::F8E4M3 if rest == 0x7f => f64::NAN,
            DType::F8E4M3Fnuz | DType::F8E5M2Fnuz if bits == 0x80 => f64::NAN,
            DType::F8E4M3 | DType::F8E4M3Fnuz | DType::F8E5M2Fnuz => self.magnitude(rest),
            _ if rest > self.infinity() => f64::NAN,
            _ if rest == self.infinity() => f64::INFINITY,
            _ => self.magnitude(rest),
        };
        magnitude.copysign(if bits == rest { 1.0 } else { -1.0 })
    }

    /// Searches for the two neighbours, and takes the nearer or else the even one.
    fn nearest(&self, value: f64) -> u64 {
        let sign = if value.is_sign_negative() { self.sign() } else { 0 };
        if value.is_nan() {
            return sign | self.infinity() | 1 << (self.mantissa_bits - 1);
        } else if self.dtype == DType::F64 {
            return value.to_bits();
        }
        let mut below = 0;
        let mut above = self.infinity();
        while above - below > 1 {
            let middle = below.midpoint(above);
            *if self.magnitude(middle) <= value.abs() { &mut below } else { &mut above } = middle;
        }
        let halfway = self.magnitude(below).midpoint(self.magnitude(above));
        let goes_up = value.abs() > halfway || (value.abs() == halfway && above.is_multiple_of(2));
        sign | if goes_up { above } else { below }
    }
}

fn power_of_two(exponent: i64) -> f64 {
    f64::from_bits(((exponent + 1023) as u64) << 52)
}
