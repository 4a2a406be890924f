from django.conf import settings
from django.db import models


class Account(models.Model):
    balance = models.IntegerField(default=0)


class Event(models.Model):
    label = models.CharField(max_length=100, unique=True)


class Order(models.Model):
    account = models.ForeignKey(Account, models.CASCADE)


class SavingsAccount(Account):
    class Meta:
        proxy = True


class Wallet(models.Model):
    user = models.OneToOneField(settings.AUTH_USER_MODEL, models.CASCADE, db_constraint=False)
    coins = models.IntegerField(default=0)
    notes = models.JSONField(default=dict)
