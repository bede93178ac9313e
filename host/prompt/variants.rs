//! Several prompts from one record, such as the two sides of a contrastive pair, or one for each answer that is drawn.

use indexmap::IndexMap;
use serde_json::Value as Json;

use super::{Error, Parameter, Record, Template, is_same_name};

#[derive(Debug, Clone, Default)]
pub struct Variants {
    /// For each variant, the columns that it adds to a record.
    pub by_name: IndexMap<String, IndexMap<String, Template>>,
    /// The number of equal prompts that each variant gives.
    pub samples: Option<u64>,
    /// The columns that every record gets first, unless it has them.
    pub parameters: IndexMap<String, Parameter>,
}

impl Variants {
    /// The column that holds a prompt's variant.
    pub const NAME: &str = "variant";
    /// The column that holds the number of the record that a prompt came from.
    pub const ROW: &str = "source_row";

    /// The names of the columns that any variant or parameter adds.
    pub fn columns(&self) -> impl Iterator<Item = &str> {
        let added = self.by_name.values().flat_map(IndexMap::keys).chain(self.parameters.keys()).map(String::as_str);
        added.chain([Self::NAME, Self::ROW].into_iter().filter(|_| !self.by_name.is_empty()))
    }

    /// The number of prompts that a record gives.
    pub fn count(&self) -> u64 {
        self.by_name.len().max(1) as u64 * self.samples.unwrap_or(1)
    }

    /// Returns a record for each sample of each variant, numbered consecutively across the input.
    pub fn expand(&self, record: Record) -> impl Iterator<Item = Result<Record, Error>> + use<> {
        let count = self.samples.unwrap_or(1);
        self.variants_of(record).into_iter().flat_map(move |variant| {
            let (record, error) = variant.map_or_else(|error| (None, Some(error)), |record| (Some(record), None));
            let copies =
                record.into_iter().flat_map(move |record| std::iter::repeat_n(record, count as usize).zip(0..));
            copies
                .map(move |(it, sample)| Ok(Record { number: it.number * count + sample, ..it }))
                .chain(error.map(Err))
        })
    }

    /// Checks a record's own values of the parameters, and gives it the defaults of the others.
    fn with_parameters(&self, mut record: Record) -> Result<Record, Error> {
        for (name, Parameter { allowed, default, .. }) in &self.parameters {
            let own = record.columns.keys().find(|column| is_same_name(column, name)).cloned();
            let own = own.and_then(|column| record.columns.shift_remove(&column));
            // A blank cell is a missing value, unless such a text is allowed.
            let is_blank = |cell: &Json| cell.as_str().is_some_and(|text| text.trim().is_empty());
            let own = own.filter(|it| !it.is_null() && (!is_blank(it) || allowed.check(it).is_ok()));
            let value = allowed.check(own.as_ref().unwrap_or(default));
            let wrong = |problem| Error::Column(format!("{}: the parameter `{name}` {problem}", place(&record)));
            let value = value.map_err(wrong)?;
            record.columns.insert(name.clone(), value);
        }
        Ok(record)
    }

    fn variants_of(&self, record: Record) -> Vec<Result<Record, Error>> {
        let record = match self.with_parameters(record) {
            Ok(record) if !self.by_name.is_empty() => record,
            alone => return vec![alone],
        };
        let variant = |(index, (name, templates)): (u64, (&String, &IndexMap<String, Template>))| {
            let mut columns = record.columns.clone();
            for (column, template) in templates {
                let failed = |error| Error::Column(format!("{}: the variant `{name}`: {error}", place(&record)));
                columns.insert(column.clone(), template.render(&record.columns).map_err(failed)?.into());
            }
            columns.extend([(Self::NAME.into(), name.as_str().into()), (Self::ROW.into(), record.number.into())]);
            Ok(Record {
                number: record.number * self.by_name.len() as u64 + index,
                columns,
                origin: record.origin.clone(),
            })
        };
        (0..).zip(&self.by_name).map(variant).collect()
    }
}

fn place(record: &Record) -> String {
    if record.origin.is_empty() { format!("row {}", record.number) } else { record.origin.clone() }
}
