"""Each task's own metric. To add one, write a `MetricDefinition` and name it here."""

from secateurs._audit.task_metrics.answers import EXACT_MATCH, SQUAD_F1
from secateurs._audit.task_metrics.detection import MAP
from secateurs._audit.task_metrics.entities import ENTITY_F1
from secateurs._audit.task_metrics.images import PSNR
from secateurs._audit.task_metrics.ranking import MRR, NDCG
from secateurs._audit.task_metrics.similarity import SPEARMAN
from secateurs._audit.task_metrics.speech import WER

TASK_METRICS = {
    each.name: each
    for each in (ENTITY_F1, MRR, NDCG, SPEARMAN, MAP, WER, PSNR, SQUAD_F1, EXACT_MATCH)
}
